"""Finds faults in a corpus, at start-up and for `ds-train check`."""
