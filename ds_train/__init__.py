"""A DeepSpeed trainer for FunASR recipes and any PyTorch model.

The public surface is the names below, `ds_train.distributed` and `ds_train.legacy`. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_train.api import train
    from ds_train.errors import RunError, UserError
    from ds_train.hooks.base import Hook
    from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
    from ds_train.metrics.meters import MetricLogger, SmoothedValue

__all__ = [
    "EpochReport",
    "Hook",
    "MetricLogger",
    "Run",
    "RunError",
    "RunResult",
    "SaveReport",
    "SmoothedValue",
    "StepReport",
    "UserError",
    "ValidationReport",
    "train",
]

_HOMES = ("errors", "metrics.meters", "hooks.events", "hooks.base", "api")  # lightest first


def __getattr__(name: str) -> Any:
    """Imports wait until a name is used: torch and DeepSpeed take seconds, and `ds-train --help` needs neither."""
    if name == "distributed":
        return importlib.import_module("ds_train.distributed")
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"ds_train.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'ds_train' has no attribute {name!r}")
