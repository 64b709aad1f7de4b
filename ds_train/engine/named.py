"""The optimizer and the scheduler that a recipe names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler

from ds_train.config.settings import Settings
from ds_train.engine.optimizers import Optimization, fused_if_possible
from ds_train.engine.schedules import DECAYS, InverseSquareRoot
from ds_train.errors import unknown_name

Classes = Mapping[str, Callable[..., Any]]

# Under the names that FunASR's recipes use, for a back end that does without FunASR.
_OPTIMIZERS = {
    name.lower(): getattr(torch.optim, name)
    for name in "Adam AdamW SGD Adadelta Adagrad Adamax ASGD RMSprop Rprop".split()
}
_SCHEDULERS = {
    "warmuplr": InverseSquareRoot,
    **{name.lower(): getattr(lr_scheduler, name) for name in ("StepLR", "MultiStepLR", "ExponentialLR")},
}


def named_optimization(
    settings: Settings, optimizers: Classes = _OPTIMIZERS, schedulers: Classes = _SCHEDULERS
) -> Optimization:
    """A back end may bring its library's classes. `linear` and `cosine` are always there."""
    if settings.optim not in optimizers:
        raise unknown_name("optim", settings.optim, optimizers)
    optimizer = fused_if_possible(optimizers[settings.optim], settings.optim_conf)
    if settings.scheduler is None:
        return Optimization(optimizer, groups=settings.optim_groups)

    schedulers = {**DECAYS, **schedulers}
    if settings.scheduler not in schedulers:
        raise unknown_name("scheduler", settings.scheduler, schedulers)
    scheduler = partial(schedulers[settings.scheduler], **settings.scheduler_conf)
    return Optimization(optimizer, scheduler, groups=settings.optim_groups)
