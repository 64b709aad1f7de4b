"""The standard metrics, weighted totals, meters, memory use, and text normalisation for scoring."""
