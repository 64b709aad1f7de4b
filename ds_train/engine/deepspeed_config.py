"""Builds the configuration that DeepSpeed is given, using only combinations that yield the right gradient."""

from collections import Counter
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import BaseModel, ValidationError
from torch import nn

from ds_train.config.engine_config import EngineConfig
from ds_train.engine.optim.from_config import check_components
from ds_train.model.parameters import count_parameters, trained_parameters
from ds_train.model.precision import BF16_WEIGHTS, FP16_AUTOCAST, FP16_WEIGHTS, Precision
from ds_train.utils.errors import UserError, closest

_LAYER_DROP_RATES = ("stochastic_depth_rate", "layer_drop_rate", "layerdrop")

# Buckets are measured in elements. By default one takes a 32nd of the model, within these bounds.
_BUCKET_OPTIONS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
_SMALLEST_DEFAULT_BUCKET = 2**18
_LARGEST_DEFAULT_BUCKET = 50_000_000
_BUCKET_ALIGNMENT = 16
_ROOM_FOR_PADDING = 1024
_BUCKETS_IN_A_MODEL = 32
_LARGEST_PERSISTENT_PARAMETER = 100_000  # DeepSpeed's default


def check_config(config: EngineConfig) -> None:
    """Raise a UserError for a mistake in the DeepSpeed JSON, before the slow part of start-up."""
    _check_section("zero_optimization", DeepSpeedZeroConfig, config.zero_options)
    _check_section("fp16", DeepSpeedFP16Config, config.loss_scale_options)
    check_components(config)


def check_model(model: nn.Module, config: EngineConfig) -> None:
    """Raise a UserError if the model has nothing to train, or skips layers at random at ZeRO stage 3."""
    if not trained_parameters(model):
        raise UserError("every parameter is frozen, so there is nothing to train")
    if config.stage == 3:
        _refuse_layer_drop(model)


def deepspeed_config(config: EngineConfig, precision: Precision, model: nn.Module) -> dict[str, Any]:
    """Return the dict that is passed to `deepspeed.initialize`."""
    values = {
        **config.other_options,
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts with it; the plan sizes the batches
        "gradient_accumulation_steps": config.accum_grad,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it waits for the device twice a step
        **_precision_sections(precision, config.loss_scale_options),
    }
    if config.stage == 0:
        # Here `Engine.step` clips, in the same pass that looks for non-finite gradients.
        return values | {"gradient_clipping": 0.0, "zero_optimization": {"stage": 0}}
    return values | {"gradient_clipping": config.grad_clip, "zero_optimization": _zero_section(config, model)}


def sub_group_size(config: EngineConfig, model: nn.Module) -> int:
    """Return how many elements stage 3 passes to the optimizer at a time."""
    return int(config.zero_options.get("sub_group_size", _default_bucket_size(model)))


def bucket_size(config: EngineConfig, model: nn.Module, option: str = "reduce_bucket_size") -> int:
    """Return the size in elements of one of DeepSpeed's communication buckets, fitted to the model.

    DeepSpeed allocates whole buckets, and its own defaults are gigabytes.
    """
    whole_model = count_parameters(model) + _ROOM_FOR_PADDING
    size = min(int(config.zero_options.get(option, _default_bucket_size(model))), whole_model)
    return max(size - size % _BUCKET_ALIGNMENT, _BUCKET_ALIGNMENT)


def gathering_limits(config: EngineConfig, model: nn.Module) -> dict[str, int]:
    """Return the options that limit how many parameters stage 3 holds whole. DeepSpeed's default is a billion."""
    bucket = bucket_size(config, model, "stage3_prefetch_bucket_size")
    defaults = {
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": bucket,
        "stage3_param_persistence_threshold": _largest_size_within(model, bucket),
    }
    return {option: int(config.zero_options.get(option, default)) for option, default in defaults.items()}


def _largest_size_within(model: nn.Module, budget: int) -> int:
    """Return the largest size limit such that all parameters within it together have at most `budget` elements.

    The result is never above DeepSpeed's default threshold for the parameters that stay whole.
    """
    total = 0
    for size, count in sorted(Counter(parameter.numel() for parameter in model.parameters()).items()):
        total += size * count
        if total > budget:
            return min(size - 1, _LARGEST_PERSISTENT_PARAMETER)
    return _LARGEST_PERSISTENT_PARAMETER


def _default_bucket_size(model: nn.Module) -> int:
    """Return a 32nd of the model's size in elements, within fixed bounds."""
    whole_model = count_parameters(model) + _ROOM_FOR_PADDING
    return min(max(whole_model // _BUCKETS_IN_A_MODEL, _SMALLEST_DEFAULT_BUCKET), _LARGEST_DEFAULT_BUCKET)


def _check_section(section: str, schema: type[BaseModel], values: dict[str, Any]) -> None:
    """Validate one section of the JSON with DeepSpeed's own schema, and raise a UserError that names the key."""
    try:
        schema(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        advice = problem["msg"]
        match = closest(key, [field.alias or name for name, field in schema.model_fields.items()])
        if problem["type"] == "extra_forbidden" and match:
            advice = f"not a setting. Did you mean {match}?"
        raise UserError(f"DeepSpeed config: {section}.{key}: {advice}") from error


def _refuse_layer_drop(model: nn.Module) -> None:
    """Raise a UserError if the model skips layers at random, which ZeRO stage 3 cannot train."""
    for name, module in model.named_modules():
        for option in _LAYER_DROP_RATES:
            rate = getattr(module, option, 0)
            if isinstance(rate, float) and rate > 0:
                raise UserError(
                    f"ZeRO stage 3 needs every rank to run the same layers, and {name} has {option}={rate:g}. "
                    "Use stage 2, or set the rate to 0."
                )


def _zero_section(config: EngineConfig, model: nn.Module) -> dict[str, Any]:
    """Return DeepSpeed's `zero_optimization` section: our defaults and the user's options, with buckets that fit."""
    # Overlap needs a second stream, whose races only a real GPU shows. `ds-train doctor` tries it on the machine.
    section = {"overlap_comm": False, **config.zero_options, "stage": config.stage, "elastic_checkpoint": False}
    for option in _BUCKET_OPTIONS:
        section[option] = bucket_size(config, model, option)
    section["sub_group_size"] = sub_group_size(config, model)
    if config.stage == 3:
        return section | gathering_limits(config, model)
    # A small bucket belongs to one or two ranks, and sending it only there is half the traffic of an all-reduce.
    return {"use_multi_rank_bucket_allreduce": False, **section, "compute_grad_norm": True}


def _precision_sections(precision: Precision, loss_scale_options: dict[str, Any]) -> dict[str, Any]:
    """Return DeepSpeed's config section for bf16 weights, fp16 weights or fp16 autocast.

    ds_train applies autocast itself, so fp32 and bf16 autocast need none. fp16 autocast has one only to make DeepSpeed
    scale the loss, and so it lists no modules to cast.
    """
    if precision == BF16_WEIGHTS:
        return {"bf16": {"enabled": True, "check_grad_overflow": True}}
    if precision == FP16_WEIGHTS:
        return {"fp16": {**loss_scale_options, "enabled": True, "auto_cast": False}}
    if precision == FP16_AUTOCAST:
        return {"torch_autocast": {"enabled": True, "dtype": "float16", "lower_precision_safe_modules": []}}
    return {}
