"""Decides a run's precision, from the recipe, the DeepSpeed JSON, `train_conf.fast`, the device and a dry run."""

from collections.abc import Callable

from ds_train import distributed
from ds_train.config.engine_config import EngineConfig
from ds_train.config.settings import TrainSettings
from ds_train.config.zero_json import ZeroJson
from ds_train.engine import runtime
from ds_train.model.precision import BF16_AUTOCAST, BF16_WEIGHTS, FP16_AUTOCAST, FP16_WEIGHTS, FP32, Precision
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log

_SPELLINGS_OF_BF16 = ("bfloat16", "bf16", "torch.bfloat16")


def choose_precision(train_conf: TrainSettings, config: EngineConfig, why_bf16_is_slower: str = "") -> Precision:
    """Return the precision that the settings ask for, in the form that this device and ZeRO stage support.

    `train_conf.fast` turns the default fp32 into bf16 autocast, unless the device lacks that or a reason is given.
    """
    precision = _requested_precision(train_conf, config.json)

    if precision == FP32 and train_conf.fast and not _is_bf16_refused(train_conf, config.json):
        if not runtime.has_fast_bf16():
            log.info("fast: no bf16, for which this device has no instructions")
        elif why_bf16_is_slower:
            log.info(f"fast: no bf16, because {why_bf16_is_slower}. To have it anyway, set train_conf.use_bf16=true.")
        else:
            log.info("fast: bf16 autocast")
            return BF16_AUTOCAST

    if precision in (BF16_AUTOCAST, BF16_WEIGHTS) and not (runtime.is_cpu() or runtime.has_fast_bf16()):
        asker = config.json.name if _precision_in_json(config.json, FP32) else "train_conf.use_bf16"
        raise UserError(
            f"{asker} asks for bf16, which this GPU does not have. Turn that off, and use fp16 with "
            "++train_conf.use_fp16=true."
        )

    # Each of DeepSpeed's two kinds of fp16 works at only some stages. At stage 0, half weights unscale a loss
    # that was never scaled. At the others, autocast clips a gradient that is still scaled.
    if precision == FP16_AUTOCAST and config.stage > 0:
        if not runtime.supports_fp16():
            raise UserError(f"this device has no fp16 for ZeRO stage {config.stage}. Use stage 0, or use_bf16=true.")
        return FP16_WEIGHTS
    return precision


def confirm_precision(precision: Precision, dry_run: Callable[[Precision], None]) -> Precision:
    """Call `dry_run` with the precision, and return the precision to train in.

    If the model cannot run on bf16 weights on some rank, all ranks fall back to bf16 autocast. All ranks must call it.
    """
    with distributed.together():
        try:
            dry_run(precision)
        except (RuntimeError, TypeError) as error:
            if precision != BF16_WEIGHTS:
                raise
            log.info(f"the model cannot run on bf16 weights here, so it uses bf16 autocast ({one_line(error)[:120]})")
            precision = BF16_AUTOCAST
            dry_run(precision)
    if BF16_AUTOCAST in distributed.all_gather_object(precision):
        return BF16_AUTOCAST
    return precision


def _is_bf16_refused(train_conf: TrainSettings, json: ZeroJson) -> bool:
    """Return whether a run in fp32 has bf16 turned off explicitly, rather than by default."""
    in_json = any(json.is_enabled(section) is False for section in ("bf16", "bfloat16"))
    return in_json or "use_bf16" in train_conf.model_fields_set


def _requested_precision(train_conf: TrainSettings, json: ZeroJson) -> Precision:
    """Return the precision that the JSON asks for, or else the recipe's, and warn if they conflict.

    Any fp16 is returned as `FP16_AUTOCAST`, because the ZeRO stage decides later which kind it will be.
    """
    in_recipe = _precision_in_recipe(train_conf)
    in_json = _precision_in_json(json, in_recipe)
    if in_json is None:
        return in_recipe
    recipe_says_so = {"use_fp16", "use_bf16"} & train_conf.model_fields_set
    if recipe_says_so and in_json.dtype != in_recipe.dtype:
        json.warn_of_conflict(f"precision {in_json.name}", in_recipe.name)
    return in_json


def _precision_in_recipe(train_conf: TrainSettings) -> Precision:
    """Return the precision that `use_fp16` and `use_bf16` ask for."""
    if train_conf.use_fp16:
        return FP16_AUTOCAST
    if train_conf.use_bf16:
        return BF16_AUTOCAST
    return FP32


def _precision_in_json(json: ZeroJson, in_recipe: Precision) -> Precision | None:
    """Return the precision that the DeepSpeed JSON asks for, or None if it leaves the choice to the recipe.

    It is fp32 if the JSON only turns off the precision that the recipe asks for.
    """
    fp16 = json.is_enabled("fp16")
    if "bf16" in json.values:
        bf16 = json.is_enabled("bf16")
    else:
        bf16 = json.is_enabled("bfloat16")

    if fp16 and bf16:
        raise UserError(f"{json.name}: fp16 and bf16 are both enabled; choose one")
    if fp16:
        return FP16_AUTOCAST  # `choose_precision` turns it into half weights at stages 1 to 3
    if bf16:
        return BF16_WEIGHTS
    if json.is_enabled("torch_autocast"):
        if json.section("torch_autocast").get("dtype", "bfloat16") in _SPELLINGS_OF_BF16:
            return BF16_AUTOCAST
        return FP16_AUTOCAST

    # The JSON may also turn off just what the recipe asks for.
    if in_recipe == FP16_AUTOCAST and fp16 is False:
        return FP32
    if in_recipe == BF16_AUTOCAST and bf16 is False:
        return FP32
    return None
