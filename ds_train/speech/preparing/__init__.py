"""Turns raw recordings into a clean corpus, for `ds-train prepare`. `pipeline` shows the steps."""
