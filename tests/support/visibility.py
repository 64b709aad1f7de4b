"""Hides the machine's GPUs from tests that did not ask for one. This does not import torch."""

import json

_HIDING = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
# In the environment, because pytest's workers start with the GPUs already hidden.
_ORIGINALS = "DS_TRAIN_TEST_ORIGINAL_VARIABLES"
# CUDA does not survive a fork. With this, torch looks for GPUs without starting it.
LEAVE_CUDA_UNSTARTED = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def for_cpu(variables):
    """The variables, with the GPUs hidden. A fork server that had touched CUDA could not fork a usable rank."""
    originals = {name: variables[name] for name in _HIDING if name in variables}
    return {_ORIGINALS: json.dumps(originals), **variables, **_HIDING}


def for_simulation(variables):
    """The variables without those that hide devices."""
    return {name: value for name, value in variables.items() if _HIDING.get(name) != value}


def for_gpus(variables):
    """The variables, with the GPUs as visible as they were to whoever started the tests."""
    return for_simulation(variables) | json.loads(variables.get(_ORIGINALS, "{}"))
