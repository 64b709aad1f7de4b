"""The DeepSpeed engine: the only code that imports deepspeed, and the only code that knows when the optimizer runs."""
