"""Finds and decodes audio, and computes its features."""
