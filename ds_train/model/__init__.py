"""Changes to a plain torch module for training: precision, activation checkpointing, compiling and fast layers."""
