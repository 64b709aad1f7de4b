"""From manifests to batches: reading, planning and loading."""
