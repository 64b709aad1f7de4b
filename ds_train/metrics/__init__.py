"""Weighted totals, meters and error rates."""
