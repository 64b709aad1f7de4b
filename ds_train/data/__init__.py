"""From datasets to each rank's batches: the batch plan, seeds and loading. It knows items only by their lengths."""
