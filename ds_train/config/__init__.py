"""Typed settings, read from a recipe and a ZeRO JSON."""
