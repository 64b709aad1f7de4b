"""The standard stats, weighted totals, meters, memory use, and the normalisation of text for scoring."""
