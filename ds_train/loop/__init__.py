"""The training loop, and the steps of it: validation, saving, resuming and stopping."""
