"""Builds, checks and restores the optimizer and its learning-rate schedule."""
