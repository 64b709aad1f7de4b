"""Resuming: the state that a run saves, finding its checkpoint, detecting changes, and taking over FunASR's runs."""
