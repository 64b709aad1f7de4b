"""Builds a job's optimizer, with its parameter groups, and the schedule of its learning rate."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ds_train.config.settings import GroupSettings
from ds_train.model.parameters import matching_parameters, trained_parameters
from ds_train.utils.errors import UserError, one_line, unknown_name_error
from ds_train.utils.log import warn_once

_NOT_FOR_ONE_GROUP = {"fused", "foreach", "capturable", "differentiable"}

MakeOptimizer = Callable[[list[Any]], Optimizer]  # takes parameters, or groups of them
MakeScheduler = Callable[[Optimizer], Any]

_WITH_FUSED_KERNELS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_KNOWN_PACKAGES = ("torch", "deepspeed", "funasr", "ds_train")
_SETTING_ERRORS = (TypeError, ValueError, KeyError, ArithmeticError)


def parameter_groups(model: nn.Module, groups: Sequence[GroupSettings]) -> list[dict[str, Any]]:
    """Split the trained parameters into groups, each parameter by the first pattern of `optim_groups` that it matches.

    Return the groups that are not empty. Parameters that match no pattern come first, because the first group's rate is
    the one that is logged.
    """
    remaining = trained_parameters(model)
    matched_groups = []
    for group in groups:
        matches = matching_parameters(model, group.match, "optim_groups: match")
        members = [parameter for parameter in remaining if parameter in matches]
        remaining = [parameter for parameter in remaining if parameter not in matches]
        if members:
            matched_groups.append({"params": members, **group.options})
        else:
            warn_once(
                f"optim_groups: match={group.match} has no effect: its tensors are frozen, or in an earlier group"
            )
    if not remaining:
        return matched_groups
    return [{"params": remaining}, *matched_groups]


def check_options(optimizer: Optimizer, groups: Sequence[GroupSettings]) -> None:
    """Raise a UserError for an unknown option or a bad value in `optim_groups`.

    torch checks only the options that an optimizer is constructed with.
    """
    if not groups:
        return
    known = optimizer.defaults.keys() - _NOT_FOR_ONE_GROUP
    kind: Any = type(optimizer)
    for group in groups:
        where = f"optim_groups: in the group of {group.match}"
        for name in group.options:
            if name not in known:
                raise unknown_name_error(f"{where}, option", name, known)
        options = {name: optimizer.defaults[name] for name in known & inspect.signature(kind).parameters.keys()}
        try:
            kind([nn.Parameter(torch.zeros(1))], **options | group.options)
        except (TypeError, ValueError, LookupError) as error:
            raise UserError(f"{where}, {kind.__name__} refuses {group.options}: {one_line(error)}") from error


class UncorrectedAdam(torch.optim.Optimizer):
    """Adam without bias correction, as DeepSpeed's `"bias_correction": false` gives. torch has no such option."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("lr, eps and weight_decay cannot be negative, and betas lie from 0 to below 1")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"decoupled_weight_decay": decoupled_weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each parameter that has a gradient. `closure` is ignored, and nothing is returned."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        """Update one parameter and its two moving averages."""
        state = self.state[parameter]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        if group["decoupled_weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            gradient = gradient.add(parameter, alpha=group["weight_decay"])

        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        mean_square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
        parameter.addcdiv_(mean, mean_square.sqrt().add_(group["eps"]), value=-group["lr"])


@dataclass(frozen=True)
class Optimization:
    """How to make a job's optimizer and scheduler. The engine makes them once the model has its final parameters."""

    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None = None
    # Where the user gave the settings of each, for messages.
    optimizer_source: str = "optim_conf"
    scheduler_source: str = "scheduler_conf"
    instance: Optimizer | None = None  # if the caller has made it already
    groups: Sequence[GroupSettings] = ()

    @classmethod
    def from_instances(cls, optimizer: Optimizer, scheduler: Any) -> "Optimization":
        """Wrap an optimizer and a scheduler that the caller has already built."""
        return cls(lambda _: optimizer, lambda _: scheduler, instance=optimizer)

    @property
    def can_build_a_spare(self) -> bool:
        """Whether a spare optimizer and scheduler can be built and stepped without touching the caller's objects."""
        if self.scheduler is not None and not _is_self_contained(self.scheduler):
            return False
        return _is_self_contained(self.optimizer)

    @property
    def moments(self) -> int:
        """How many numbers the optimizer keeps for each weight, such as 2 for Adam. An unknown kind counts as 0."""
        kind: Any = getattr(self.optimizer, "func", self.optimizer)
        options = getattr(self.optimizer, "keywords", {})
        if self.instance is not None:
            kind = type(self.instance)
            options = getattr(self.instance, "defaults", {})
        ancestors = getattr(kind, "__mro__", ())
        if torch.optim.SGD in ancestors:
            return int(bool(options.get("momentum")))
        return 2 if _is_known_adam(kind) else 0

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        """Build the optimizer over the model's trained parameters. Bad settings raise a UserError."""
        parameters: list[Any] = trained_parameters(model)
        if self.groups:
            parameters = parameter_groups(model, self.groups)
        try:
            optimizer = self.optimizer(parameters)
        except (*_SETTING_ERRORS, RuntimeError) as error:
            raise UserError(
                f"the optimizer refuses its settings ({self.optimizer_source}): {one_line(error)}"
            ) from error
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"the optimizer must be a torch.optim.Optimizer, and {type(optimizer).__name__} is not")
        check_options(optimizer, self.groups)
        return optimizer

    def make_schedule(self, optimizer: Optimizer) -> "Schedule":
        """Build the scheduler for this optimizer, and return it in a `Schedule`. An unusable one raises a UserError."""
        if self.scheduler is None:
            return Schedule(None, optimizer)
        has_several_rates = bool(self.groups) and len(_rates(optimizer)) > 1
        try:
            scheduler = self.scheduler(optimizer)
        except _SETTING_ERRORS as error:
            raise self.scheduler_error(error) from error
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UserError(
                f"ReduceLROnPlateau ({self.scheduler_source}) needs a metric, and the scheduler is stepped without "
                "one; use another"
            )
        if has_several_rates and _has_one_rate_for_all(scheduler, optimizer):
            raise UserError(
                f"{type(scheduler).__name__} ({self.scheduler_source}) gives every group the same rate, so the rates "
                "in optim_groups would be lost. Use a scheduler that scales them, such as linear, cosine or warmuplr."
            )
        return Schedule(scheduler, optimizer)

    def scheduler_error(self, error: Exception) -> UserError:
        """Return a UserError that quotes the scheduler's error, and names where its settings came from."""
        return UserError(f"the scheduler refuses its settings ({self.scheduler_source}): {one_line(error)}")


class Schedule:
    """The learning rate as a function of the updates made. Resuming replays it, so it has no state to save."""

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        self.updates = 0
        self.scheduler = scheduler  # None for a constant rate
        self.rate_sum = 0.0  # of the rates so far under a `LambdaLR`, whose function shows only in its values
        self._optimizer = optimizer

    @property
    def lr(self) -> float:
        """The current learning rate of the first parameter group."""
        return float(self._optimizer.param_groups[0].get("lr") or 0.0)  # some optimizers choose their own

    def advance(self, updates: int = 1) -> None:
        """Move the schedule on by this many optimizer updates."""
        self.updates += updates
        if self.scheduler is None:
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # torch cannot see the steps that DeepSpeed takes
            for _ in range(updates):
                self.scheduler.step()
                if isinstance(self.scheduler, torch.optim.lr_scheduler.LambdaLR):
                    self.rate_sum += float(sum(self.scheduler.get_last_lr()))


def fused_if_possible(kind: Callable[..., Optimizer], options: dict[str, Any]) -> MakeOptimizer:
    """Return a factory for the optimizer, with `fused=True` added for Adam, AdamW and SGD.

    Options that set `fused` or `foreach` are left as they are. Fused kernels need no compiler, and run on CPU and CUDA.
    """
    user_has_chosen = "fused" in options or "foreach" in options
    if kind in _WITH_FUSED_KERNELS and not user_has_chosen:
        options = {**options, "fused": True}
    return partial(kind, **options)


def _rates(optimizer: Optimizer) -> set[float]:
    """Return the distinct learning rates of the optimizer's groups."""
    return {float(group.get("lr") or 0.0) for group in optimizer.param_groups}


def _has_one_rate_for_all(scheduler: Any, optimizer: Optimizer) -> bool:
    """Return whether the scheduler gives every group the same peak rate.

    DeepSpeed's warm-ups start at zero and store their peaks, while other schedulers set the rates at once.
    """
    peaks = set(getattr(scheduler, "max_lrs", ())) or _rates(optimizer)
    return len(peaks) == 1 and peaks != {0}


def _is_known_adam(kind: Any) -> bool:
    """Return whether this class has "Adam" in its name and is from torch, DeepSpeed, FunASR or ds_train.

    Those keep two fp32 moments. Another package's may keep them in 8 bits.
    """
    package = getattr(kind, "__module__", "").partition(".")[0]
    return package in _KNOWN_PACKAGES and "Adam" in getattr(kind, "__name__", "")


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of all the optimizer's groups, in one list."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_within(optimizer: Optimizer) -> list[Optimizer]:
    """Return this optimizer and all those that it wraps, outermost first."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = [value]
            if isinstance(value, list | tuple):
                members = list(value)
            found += [member for member in members if isinstance(member, Optimizer) and member not in found]
    return found


def _is_self_contained(factory: Callable[..., Any]) -> bool:
    """Return whether a factory is a library's class with plain arguments, so that calling it twice is harmless.

    A function, or a tensor among the arguments, may carry state between calls.
    """
    if isinstance(factory, partial):
        return _is_plain([*factory.args, *factory.keywords.values()]) and _is_self_contained(factory.func)
    return inspect.isclass(factory) and factory.__module__.partition(".")[0] in _KNOWN_PACKAGES


def _is_plain(value: object) -> bool:
    """Return whether a value is a number, a string, None, or a list of those."""
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    return isinstance(value, int | float | str | None)
