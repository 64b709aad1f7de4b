"""Turns datasets into each rank's batches: the batch plan, seeds and loading. Planning uses only items' lengths."""
