"""The configuration that DeepSpeed is given: only combinations that yield the right gradient."""

from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import ValidationError
from torch import nn

from ds_train.config.zero import EngineConfig, Precision
from ds_train.engine import runtime
from ds_train.errors import UserError, closest

_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
_LAYER_DROP_RATES = ("stochastic_depth_rate", "layer_drop_rate", "layerdrop")


def check_config(config: EngineConfig) -> None:
    """Refuse what DeepSpeed would, before the slow part of start-up."""
    sections = {
        "zero_optimization": (DeepSpeedZeroConfig, config.zero),
        "fp16": (DeepSpeedFP16Config, config.loss_scaling),
    }
    for name, (schema, values) in sections.items():
        try:
            schema(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            known = [field.alias or field_name for field_name, field in schema.model_fields.items()]
            match = closest(key, known) if problem["type"] == "extra_forbidden" else None
            advice = f"not a setting. Did you mean {match}?" if match else problem["msg"]
            raise UserError(f"DeepSpeed config: {name}.{key}: {advice}") from error
    if config.precision is Precision.FP16 and config.stage > 0 and not runtime.supports_fp16():
        raise UserError(f"this device has no fp16 for ZeRO stage {config.stage}. Use stage 0, or use_bf16=true.")


def check_model(model: nn.Module, config: EngineConfig) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("every parameter is frozen, so there is nothing to train")
    for name, module in model.named_modules() if config.stage == 3 else ():
        for rate in _LAYER_DROP_RATES:
            if isinstance(value := getattr(module, rate, 0), float) and value > 0:
                raise UserError(
                    f"ZeRO stage 3 needs every rank to run the same layers, and {name} has {rate}={value:g}. "
                    "Use stage 2, or set the rate to 0."
                )


def deepspeed_config(config: EngineConfig, model: nn.Module) -> dict[str, Any]:
    return {
        **config.passed_on,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": config.accum_grad,
        # At stage 0 Engine.step clips, in the same pass that looks for non-finite gradients.
        "gradient_clipping": config.grad_clip if config.stage else 0.0,
        "zero_optimization": _zero(config, model),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own needs a compiler
        **_precision(config),
    }


def _zero(config: EngineConfig, model: nn.Module) -> dict[str, Any]:
    zero = {**config.zero, "stage": config.stage, "elastic_checkpoint": False}
    # DeepSpeed allocates whole buckets, and its defaults are gigabytes.
    whole_model = sum(parameter.numel() for parameter in model.parameters()) + 1024
    usual = min(max(whole_model // 16, 2**22), 5e7)
    for key in _BUCKETS:
        zero[key] = min(int(zero.get(key, usual)), whole_model) // 16 * 16 or 16
    zero.setdefault("sub_group_size", int(usual))  # stage 3 copies the gradients of one such group at a time
    if config.stage in (1, 2):
        zero |= {"overlap_comm": False, "compute_grad_norm": True}  # gradients are reduced after the last backward
    if config.stage == 0:
        zero = {"stage": 0}
    return zero


def _precision(config: EngineConfig) -> dict[str, Any]:
    """fp16 takes two routes: at stage 0 `fp16.enabled` unscales a loss that it never scaled, and at the other
    stages `torch_autocast` clips a gradient that is still scaled."""
    if config.precision is Precision.BF16_WEIGHTS:
        return {"bf16": {"enabled": True, "check_grad_overflow": True}}
    if config.precision is Precision.FP16 and config.stage > 0:
        return {"fp16": {**config.loss_scaling, "enabled": True, "auto_cast": False}}
    if config.precision is Precision.FP16:
        return {"torch_autocast": {"enabled": True, "dtype": "float16", "lower_precision_safe_modules": []}}
    return {}
