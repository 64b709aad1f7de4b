"""Typed settings, read from a recipe and a DeepSpeed JSON."""
