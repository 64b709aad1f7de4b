"""The training loop and its parts: the step, validation, saving, stopping on request, and the watchdog."""
