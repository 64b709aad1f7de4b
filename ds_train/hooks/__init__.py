"""Hooks: the observers of a run. No result depends on them, or on their order."""
