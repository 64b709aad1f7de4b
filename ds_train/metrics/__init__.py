"""Weighted totals of a model's stats, meters, and memory use."""
