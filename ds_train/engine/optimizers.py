"""Makes the optimizer and the scheduler, from the recipe or the JSON."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from deepspeed.runtime import lr_schedules
from torch import nn
from torch.optim import Optimizer

from ds_train.config.zero import EngineConfig
from ds_train.errors import UserError, one_line, unknown_name

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
MakeScheduler = Callable[[Optimizer], Any]

# ZeRO steps flat partitions, which is right only for a rule that treats each element on its own.
_ELEMENTWISE = "Adam AdamW SGD Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop".split()
_NOT_ELEMENTWISE = ("LBFGS", "Adafactor", "Muon")


@dataclass(frozen=True)
class Optimization:
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None = None

    @classmethod
    def of(cls, optimizer: Optimizer, scheduler: Any) -> "Optimization":
        """Objects that the caller has made, over all parameters, and perhaps frozen ones."""
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return cls(lambda _: optimizer, None if scheduler is None else lambda _: scheduler)

    def overruled_by(self, config: EngineConfig, total_steps: int) -> "Optimization":
        optimizer, scheduler = self.optimizer, self.scheduler
        if config.optimizer:
            optimizer = _json_optimizer(config.optimizer.name, dict(config.optimizer.options))
        if config.scheduler:
            scheduler = _json_scheduler(config.scheduler.name, config.scheduler.options, total_steps)
        return Optimization(optimizer, scheduler)

    def make_optimizer(self, parameters: list[nn.Parameter], stage: int = 0) -> Optimizer:
        try:
            optimizer = self.optimizer(parameters)
        except (TypeError, ValueError) as error:
            raise UserError(f"the optimizer refuses its settings (optim_conf): {one_line(error)}") from error
        name = type(optimizer).__name__
        if name == "LBFGS" or (stage > 0 and name in _NOT_ELEMENTWISE):
            raise UserError(f"the optimizer {name} cannot run at ZeRO stage {stage}; use Adam, AdamW or SGD")
        return optimizer


class Schedule:
    """The learning rate as a function of the updates made. Resuming replays it, so it has no state to save."""

    def __init__(self, make: MakeScheduler | None, optimizer: Optimizer, updates: int = 0) -> None:
        self.updates = 0
        self._optimizer = optimizer
        try:
            self._scheduler = make(optimizer) if make else None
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
        if self._scheduler is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # torch cannot see the steps that DeepSpeed takes
                for _ in range(updates):
                    self._scheduler.step()


def fused(kind: Callable[..., Optimizer], options: dict[str, Any]) -> MakeOptimizer:
    """torch's fused kernels need no compiler, and run on CPU and CUDA."""
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not {"fused", "foreach"} & set(options):
        options = {**options, "fused": True}
    return partial(kind, **options)


def moment_names(optimizer: Optimizer) -> set[str]:
    """What this kind of optimizer keeps for each element, found by a step on a scratch parameter."""
    scratch = nn.Parameter(torch.zeros(2))
    scratch.grad = torch.ones(2)
    accepted = inspect.signature(type(optimizer)).parameters.keys() - {"fused", "foreach", "capturable"}
    twin = type(optimizer)([scratch], **{key: value for key, value in optimizer.defaults.items() if key in accepted})
    twin.step()
    return {key for key, value in twin.state[scratch].items() if isinstance(value, torch.Tensor) and value.dim()}


def _json_optimizer(name: str, options: dict[str, Any]) -> MakeOptimizer:
    known = {known.lower(): known for known in _ELEMENTWISE}
    if name.lower() not in known:
        raise unknown_name("DeepSpeed config: optimizer.type", name, _ELEMENTWISE)
    name = known[name.lower()]
    if name in ("Adam", "AdamW"):  # as DeepSpeed reads them: decoupled decay unless told otherwise, and none by default
        options.pop("torch_adam", None)
        name = "AdamW" if options.pop("adam_w_mode", True) or name == "AdamW" else "Adam"
        options.setdefault("weight_decay", 0.0)
    return fused(getattr(torch.optim, name), options)


def _json_scheduler(name: str, options: dict[str, Any], total_steps: int) -> MakeScheduler:
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if not inspect.isclass(kind):
        raise unknown_name("DeepSpeed config: scheduler.type", name, lr_schedules.VALID_LR_SCHEDULES)
    if "total_num_steps" in inspect.signature(kind).parameters:
        options = {"total_num_steps": total_steps, **options}
    return partial(kind, **options)
