"""Makes the optimizer and the scheduler, from the recipe or the JSON."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from deepspeed.runtime import lr_schedules
from torch import nn
from torch.optim import Optimizer

from ds_train.config.engine_config import Component, EngineConfig
from ds_train.errors import UserError, one_line, unknown_name

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
MakeScheduler = Callable[[Optimizer], Any]

# ZeRO steps flat partitions, which is right only for a rule that treats each element on its own.
_ELEMENTWISE = "Adam AdamW SGD Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop".split()
_NOT_ELEMENTWISE = ("LBFGS", "Adafactor", "Muon")
_WITH_FUSED_KERNELS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


@dataclass(frozen=True)
class Optimization:
    """How to make a job's optimizer and scheduler. The engine makes them once the model has its final parameters."""

    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None = None

    @classmethod
    def from_instances(cls, optimizer: Optimizer, scheduler: Any) -> "Optimization":
        """For objects that the caller has made already. Frozen parameters are taken out, as ZeRO requires."""
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        if scheduler is None:
            return cls(lambda _: optimizer)
        return cls(lambda _: optimizer, lambda _: scheduler)

    def overridden_by(self, config: EngineConfig, total_steps: int) -> "Optimization":
        """With the JSON's optimizer and scheduler, where it names them."""
        result = self
        if config.optimizer:
            result = replace(result, optimizer=_optimizer_from_json(config.optimizer))
        if config.scheduler:
            result = replace(result, scheduler=_scheduler_from_json(config.scheduler, total_steps))
        return result

    def make_optimizer(self, parameters: list[nn.Parameter], stage: int = 0) -> Optimizer:
        try:
            optimizer = self.optimizer(parameters)
        except (TypeError, ValueError) as error:
            raise UserError(f"the optimizer refuses its settings (optim_conf): {one_line(error)}") from error
        name = type(optimizer).__name__
        needs_closure = name == "LBFGS"
        if needs_closure or (stage > 0 and name in _NOT_ELEMENTWISE):
            raise UserError(f"the optimizer {name} cannot run at ZeRO stage {stage}; use Adam, AdamW or SGD")
        return optimizer


class Schedule:
    """The learning rate as a function of the updates made. Resuming replays it, so it has no state to save."""

    def __init__(self, make_scheduler: MakeScheduler | None, optimizer: Optimizer, updates: int = 0) -> None:
        self.updates = 0
        self._optimizer = optimizer
        self._scheduler = None
        if make_scheduler is not None:
            try:
                self._scheduler = make_scheduler(optimizer)
            except (TypeError, ValueError, KeyError) as error:
                raise UserError(f"the scheduler refuses its settings (scheduler_conf): {one_line(error)}") from error
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UserError("ReduceLROnPlateau needs a metric, and the scheduler is stepped without one; use another")
        self.advance(updates)

    @property
    def lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def advance(self, updates: int = 1) -> None:
        self.updates += updates
        if self._scheduler is None:
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # torch cannot see the steps that DeepSpeed takes
            for _ in range(updates):
                self._scheduler.step()


def fused_if_possible(kind: Callable[..., Optimizer], options: dict[str, Any]) -> MakeOptimizer:
    """torch's fused kernels need no compiler, and run on CPU and CUDA."""
    user_has_chosen = "fused" in options or "foreach" in options
    if kind in _WITH_FUSED_KERNELS and not user_has_chosen:
        options = {**options, "fused": True}
    return partial(kind, **options)


def _optimizer_from_json(optimizer: Component) -> MakeOptimizer:
    by_lowercase = {name.lower(): name for name in _ELEMENTWISE}
    name = by_lowercase.get(optimizer.name.lower())
    if name is None:
        raise unknown_name("DeepSpeed config: optimizer.type", optimizer.name, _ELEMENTWISE)

    options = dict(optimizer.options)
    if name in ("Adam", "AdamW"):
        # As DeepSpeed reads them: the decay is decoupled unless told otherwise, and there is none by default.
        options.pop("torch_adam", None)
        if options.pop("adam_w_mode", True):
            name = "AdamW"
        options.setdefault("weight_decay", 0.0)
    return fused_if_possible(getattr(torch.optim, name), options)


def _scheduler_from_json(scheduler: Component, total_steps: int) -> MakeScheduler:
    kind = getattr(lr_schedules, scheduler.name, None) or getattr(torch.optim.lr_scheduler, scheduler.name, None)
    if not inspect.isclass(kind):
        raise unknown_name("DeepSpeed config: scheduler.type", scheduler.name, lr_schedules.VALID_LR_SCHEDULES)
    options = dict(scheduler.options)
    if "total_num_steps" in inspect.signature(kind).parameters:
        options.setdefault("total_num_steps", total_steps)
    return partial(kind, **options)
