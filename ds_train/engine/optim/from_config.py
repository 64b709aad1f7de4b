"""Chooses the optimizer and the scheduler that a recipe or a DeepSpeed JSON names.

The JSON is read as DeepSpeed would read it, but torch's classes are used, because they need no compiler.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from deepspeed.runtime import lr_schedules
from torch.optim import lr_scheduler

from ds_train.config.engine_config import Component, EngineConfig
from ds_train.config.settings import Settings
from ds_train.config.zero_json import ZeroJson
from ds_train.engine.optim.optimizers import (
    MakeOptimizer,
    MakeScheduler,
    Optimization,
    UncorrectedAdam,
    fused_if_possible,
)
from ds_train.engine.optim.schedules import DECAYS, InverseSquareRoot
from ds_train.utils.errors import UserError, closest, unknown_name_error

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

_JSON_OPTIMIZERS = "Adam AdamW SGD Adagrad Adadelta Adafactor Adamax ASGD NAdam RAdam RMSprop Rprop".split()
_ONLY_IN_DEEPSPEED = "lamb lion muon muadam muadamw musgd onebitadam onebitlamb zerooneadam".split()

# Options of DeepSpeed's own classes that do not change the update.
_NEEDLESS_OPTIONS = {
    "Adam": ("torch_adam", "set_grad_none", "fp32_optimizer_states"),
    "AdamW": ("torch_adam", "set_grad_none", "fp32_optimizer_states"),
    "Adagrad": ("amsgrad", "fp32_optimizer_states"),
}
_WARM_UP_TYPES = (lr_schedules.WARMUP_LOG_RATE, lr_schedules.WARMUP_LINEAR_RATE)


def named_optimization(
    settings: Settings, optimizers: Classes = _OPTIMIZERS, schedulers: Classes = _SCHEDULERS
) -> Optimization:
    """Return the factories for the optimizer and the scheduler that the recipe names, or raise a UserError.

    A back end may pass its library's classes. `linear` and `cosine` are always available.
    """
    if settings.optim not in optimizers:
        raise unknown_name_error("optim", settings.optim, optimizers)
    optimizer = fused_if_possible(optimizers[settings.optim], settings.optim_conf)
    if settings.scheduler is None:
        return Optimization(optimizer, groups=settings.optim_groups)

    schedulers = {**DECAYS, **schedulers}
    if settings.scheduler not in schedulers:
        raise unknown_name_error("scheduler", settings.scheduler, schedulers)
    scheduler = partial(schedulers[settings.scheduler], **settings.scheduler_conf)
    return Optimization(optimizer, scheduler, groups=settings.optim_groups)


def overridden_by_json(optimization: Optimization, config: EngineConfig, total_steps: int | None) -> Optimization:
    """Return the `Optimization` with the optimizer and the scheduler of the DeepSpeed JSON, where it names them.

    `total_steps` is None if the run's length is not known.
    """
    json = config.json
    if config.optimizer:
        optimization = replace(
            optimization,
            optimizer=_optimizer(json, config.optimizer),
            instance=None,
            optimizer_source=f"{json.name}: optimizer.params {config.optimizer.options}",
        )
    if config.scheduler:
        optimization = replace(
            optimization,
            scheduler=_scheduler(json, config.scheduler, total_steps),
            scheduler_source=f"{json.name}: scheduler.params {config.scheduler.options}",
        )
    return optimization


def check_components(config: EngineConfig) -> None:
    """Raise a UserError for a wrong name or option in the JSON's optimizer or scheduler. It needs no model."""
    if config.optimizer:
        _optimizer(config.json, config.optimizer)
    if config.scheduler:
        _scheduler(config.json, config.scheduler, total_steps=1)


def _optimizer(json: ZeroJson, optimizer: Component) -> MakeOptimizer:
    """Return a factory for the JSON's optimizer, with DeepSpeed's options translated to torch's."""
    name = _optimizer_name(json, optimizer.name)
    needless = _NEEDLESS_OPTIONS.get(name, ())
    options = {key: value for key, value in optimizer.options.items() if key not in needless}
    if "max_grad_norm" in options:
        raise UserError(f"{json.name}: optimizer.params.max_grad_norm is not supported; use gradient_clipping")

    kind: Any = getattr(torch.optim, name)
    if name in ("Adam", "AdamW"):
        # As DeepSpeed reads them: the decay is decoupled unless told otherwise, and there is none by default.
        is_decoupled = _pop_switch(json, options, "adam_w_mode") or name == "AdamW"
        options.setdefault("weight_decay", 0.0)
        if not _pop_switch(json, options, "bias_correction"):
            kind = UncorrectedAdam
            options["decoupled_weight_decay"] = is_decoupled
            if not options.get("amsgrad"):
                options.pop("amsgrad", None)
        elif is_decoupled:
            kind = torch.optim.AdamW
    return fused_if_possible(kind, _checked(json, "optimizer", kind, options))


def _optimizer_name(json: ZeroJson, given: str) -> str:
    """Return the name of the torch class for the JSON's `optimizer.type`, or raise a UserError."""
    for name in _JSON_OPTIMIZERS:
        if name.lower() == given.lower() and hasattr(torch.optim, name):
            return name
    if given.lower() in _ONLY_IN_DEEPSPEED:
        raise UserError(
            f"{json.name}: optimizer.type={given} is not supported. Use one of: {', '.join(_JSON_OPTIMIZERS)}."
        )
    raise unknown_name_error(f"{json.name}: optimizer.type", given, _JSON_OPTIMIZERS)


def _pop_switch(json: ZeroJson, options: dict[str, Any], key: str) -> bool:
    """Remove a boolean option and return its value, which is True by default."""
    return json.as_type(f"optimizer.params.{key}", options.pop(key, True), bool)


def _scheduler(json: ZeroJson, scheduler: Component, total_steps: int | None) -> MakeScheduler:
    """Return a factory for the JSON's scheduler, with the run's length filled in if it needs that."""
    kind = _scheduler_class(json, scheduler.name)
    options = _checked(json, "scheduler", kind, scheduler.options)
    if options.get("warmup_type", _WARM_UP_TYPES[0]) not in _WARM_UP_TYPES:
        raise unknown_name_error(f"{json.name}: scheduler.params.warmup_type", options["warmup_type"], _WARM_UP_TYPES)

    if "total_num_steps" in inspect.signature(kind).parameters and "total_num_steps" not in options:
        if total_steps is None:
            raise UserError(
                f"{json.name}: scheduler.params.total_num_steps needs a number, "
                "because the length of a run on your own loaders is not known"
            )
        options["total_num_steps"] = total_steps
    return partial(kind, **options)


def _scheduler_class(json: ZeroJson, name: str) -> type:
    """Return DeepSpeed's or torch's scheduler class of that name, or raise a UserError."""
    if name in lr_schedules.VALID_LR_SCHEDULES:
        return getattr(lr_schedules, name)
    kind = getattr(lr_scheduler, name, None)
    if inspect.isclass(kind) and lr_scheduler.LRScheduler in kind.__mro__[1:]:
        return kind
    raise unknown_name_error(f"{json.name}: scheduler.type", name, lr_schedules.VALID_LR_SCHEDULES)


def _checked(json: ZeroJson, section: str, kind: type, options: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON's options for a class, converted where the class's default is a bool, a pair or a number.

    Raise a UserError for an unknown option, or a value that cannot be converted. The class's own errors would not name
    the key, or would come in the middle of the run.
    """
    _, *accepted = inspect.signature(kind).parameters.values()  # the first takes the parameters, or the optimizer
    defaults = {parameter.name: parameter.default for parameter in accepted}
    checked = {}
    for name, value in options.items():
        key = f"{section}.params.{name}"
        if name not in defaults:
            advice = f"It takes: {', '.join(defaults)}."
            match = closest(name, defaults)
            if match:
                advice = f"Did you mean {match}?"
            raise UserError(f"{json.name}: {key} is not an option of {kind.__name__}. {advice}")

        default = defaults[name]
        if isinstance(default, bool):
            value = json.as_type(key, value, bool)
        elif isinstance(default, tuple):
            value = json.as_type(key, value, tuple[float, float])
        elif isinstance(default, int | float) and isinstance(value, str | dict):
            value = json.as_type(key, value, float)
        checked[name] = value
    return checked
