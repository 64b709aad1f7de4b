"""A DeepSpeed trainer for FunASR recipes and any PyTorch model.

The public API is the names below, `ds_train.distributed` and `ds_train.legacy`. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_train.api import train
    from ds_train.hooks.base import Hook
    from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
    from ds_train.metrics.meters import MetricLogger, SmoothedValue
    from ds_train.utils.errors import RunError, UserError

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

# The modules that define those names. They are searched in this order, so the lightest to import comes first.
_PUBLIC_MODULES = ("utils.errors", "metrics.meters", "hooks.events", "hooks.base", "api")


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used.

    torch and DeepSpeed take seconds to import, and `ds-train --help` needs neither.
    """
    if name == "distributed":
        return importlib.import_module("ds_train.distributed")
    if name in __all__:
        for module_name in _PUBLIC_MODULES:
            module = importlib.import_module(f"ds_train.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'ds_train' has no attribute {name!r}")
