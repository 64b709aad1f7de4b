"""Weighted totals of a model's stats, meters, and memory use."""

INSERTED_WORDS = "inserted_words"  # the stat of a set whose references are all empty, which has no error rate
NON_FINITE_BATCHES = "non_finite_batches"  # the count of validation batches that the mean loss leaves out
