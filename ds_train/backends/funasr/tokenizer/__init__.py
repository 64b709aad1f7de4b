"""Reads, checks and extends the tokenizers of FunASR's models."""
