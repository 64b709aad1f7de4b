"""What a run remembers, and how it carries on: finding the checkpoint, telling what changed, taking over a folder."""
