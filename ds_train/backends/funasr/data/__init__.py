"""Connects FunASR's datasets and frontends to our index, audio reader and batch plan."""
