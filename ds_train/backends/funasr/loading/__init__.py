"""Finds a FunASR model folder, and loads its recipe, its weights and any trusted code."""
