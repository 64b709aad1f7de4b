"""Our own learning-rate schedules, and what fits any schedule to the length of a run."""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ds_train.engine.optim.optimizers import Optimization
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


class _Scaled(LRScheduler, ABC):
    """A scheduler that multiplies each group's own rate by one factor."""

    @abstractmethod
    def factor(self, updates: int) -> float:
        """Return the factor for the learning rate after this many updates."""

    def get_lr(self) -> list[Any]:
        """Return each group's base rate times the current factor."""
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


class _Decay(_Scaled):
    """A scheduler that warms up from zero to the full rate, and is at zero again when the run ends.

    With `delay_ratio`, the first of several groups waits for that share of the run, and then has a warm-up of its own.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, delay_ratio: float = 0) -> None:
        if not 0 <= delay_ratio < 1:
            raise ValueError("delay_ratio must be at least 0, and under 1")
        if warmup_steps < 0:
            raise ValueError("warmup_steps must not be negative")
        self._total_steps = total_steps
        self._warmup_steps = warmup_steps
        self._delay_steps = int(delay_ratio * total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Return each group's rate."""
        rates = super().get_lr()
        if self._delay_steps and len(rates) > 1:
            rates[0] *= min(1, max(0, self.last_epoch - self._delay_steps) / max(1, self._warmup_steps))
        return rates

    @abstractmethod
    def remaining(self, progress: float) -> float:
        """Return the share of the rate that is left, which falls from 1 to 0 as `progress` goes from 0 to 1."""

    def factor(self, updates: int) -> float:
        """Return the factor for the learning rate after this many updates: a linear warm-up, and then the decay."""
        if updates < self._warmup_steps:
            return updates / self._warmup_steps
        progress = (updates - self._warmup_steps) / max(1, self._total_steps - self._warmup_steps)
        return self.remaining(min(progress, 1.0))


class LinearDecay(_Decay):
    """`scheduler=linear`: a warm-up, and then a straight line down to zero."""

    def remaining(self, progress: float) -> float:
        """Return the share of the rate that is left, which falls in a straight line as `progress` goes to 1."""
        return 1 - progress


class CosineDecay(_Decay):
    """`scheduler=cosine`: a warm-up, and then half a cosine down to zero."""

    def remaining(self, progress: float) -> float:
        """Return the share of the rate that is left, which falls along half a cosine as `progress` goes to 1."""
        return (1 + math.cos(math.pi * progress)) / 2


class InverseSquareRoot(_Scaled):
    """`scheduler=warmuplr` without FunASR: a warm-up, and then a decay with the inverse square root of the step."""

    def __init__(self, optimizer: Optimizer, warmup_steps: float = 25000) -> None:
        if warmup_steps <= 0:
            raise ValueError("warmup_steps must be at least 1")
        self._warmup_steps = warmup_steps
        super().__init__(optimizer)

    def factor(self, updates: int) -> float:
        """Return the factor for the learning rate: a linear warm-up to 1, and then an inverse square root decay."""
        share_of_warm_up = (updates + 1) / self._warmup_steps
        return min(share_of_warm_up, share_of_warm_up**-0.5)


DECAYS = {"linear": LinearDecay, "cosine": CosineDecay}


def fitted_to_run(optimization: Optimization, total_steps: int) -> Optimization:
    """Return the `Optimization` with its scheduler's `total_steps` and `warmup_steps` set for a run of this length.

    Only the linear and cosine schedulers get `total_steps`, unless it is already set. `warmup_ratio` is converted to
    `warmup_steps` for a scheduler class that accepts only the latter.
    """
    scheduler = optimization.scheduler
    if not (isinstance(scheduler, partial) and inspect.isclass(scheduler.func)):
        return optimization
    options = dict(scheduler.keywords)
    is_a_decay = scheduler.func in DECAYS.values()
    if is_a_decay:
        total_steps = options.setdefault("total_steps", total_steps)
        if not isinstance(total_steps, int):
            raise UserError(f"scheduler_conf.total_steps={total_steps!r}: give a whole number")

    accepted = inspect.signature(scheduler.func).parameters
    if "warmup_steps" in accepted and "warmup_ratio" not in accepted:
        ratio = options.pop("warmup_ratio", None)
        if ratio is not None:
            steps = _warmup_steps(ratio, total_steps, options.get("warmup_steps"))
            # A decay's warm-up starts at zero, so it must leave a step to learn in. Other schedulers divide by it.
            options["warmup_steps"] = max(0, min(steps, total_steps - 1)) if is_a_decay else max(1, steps)
    return replace(optimization, scheduler=partial(scheduler.func, *scheduler.args, **options))


def _warmup_steps(ratio: object, total_steps: int, stated_steps: object) -> int:
    """Convert `warmup_ratio` to steps, and warn if that overrides `warmup_steps`."""
    if not (isinstance(ratio, int | float) and 0 <= ratio <= 1):
        raise UserError(f"scheduler_conf.warmup_ratio={ratio!r}: give a share of the run, from 0 to 1")
    steps = math.ceil(ratio * total_steps)
    if stated_steps is not None:
        log.warning(
            f"scheduler_conf.warmup_ratio={ratio:g} makes {steps:,} steps, and wins over warmup_steps={stated_steps}"
        )
    return steps
