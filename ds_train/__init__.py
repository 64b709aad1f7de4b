"""A DeepSpeed trainer for FunASR recipes and any PyTorch model."""
