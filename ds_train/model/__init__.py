"""Passes over a plain torch module: precision, recomputation and fast layers. Nothing here knows of DeepSpeed."""
