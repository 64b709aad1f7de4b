"""Reads a corpus of any format into an index of utterances."""
