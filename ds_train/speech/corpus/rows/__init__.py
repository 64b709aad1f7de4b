"""Turns the rows of a table or a manifest into utterances. All corpus formats share this."""
