"""Merges a ZeRO JSON with the recipe. Where both give a value the JSON wins; "auto" defers to the recipe."""

import json
import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ds_train.config.settings import Settings, TrainSettings
from ds_train.errors import UserError, closest
from ds_train.log import log
from ds_train.text import read_text

T = TypeVar("T")

# Beside this file in a wheel, at the top of a checkout.
_SHIPPED = (Path(__file__).parent / "ds_configs", Path(__file__).parents[2] / "ds_configs")
_MERGED = "gradient_accumulation_steps gradient_clipping fp16 bf16 bfloat16 torch_autocast optimizer scheduler".split()
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_PASSED_ON = """
    steps_per_print wall_clock_breakdown communication_data_type prescale_gradients gradient_predivide_factor
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer comms_logger flops_profiler
""".split()
_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?")
_RECIPE_NAMES = {"warmup_max_lr": "lr", "warmup_num_steps": "warmup_steps", "total_num_steps": "total_steps"}


class Precision(Enum):
    FP32 = "fp32"
    BF16 = "bf16 autocast"
    BF16_WEIGHTS = "bf16 weights"
    FP16 = "fp16"


@dataclass(frozen=True)
class Component:
    """An optimizer or a scheduler that the JSON names."""

    name: str
    options: dict[str, Any]


@dataclass(frozen=True)
class EngineConfig:
    stage: int = 0
    precision: Precision = Precision.FP32
    accum_grad: int = 1
    grad_clip: float = 0.0
    grad_clip_type: float = 2.0
    optimizer: Component | None = None
    scheduler: Component | None = None
    zero: dict[str, Any] = field(default_factory=dict)  # the JSON's zero_optimization
    loss_scaling: dict[str, Any] = field(default_factory=dict)  # the JSON's fp16
    passed_on: dict[str, Any] = field(default_factory=dict)

    @property
    def offloads(self) -> bool:
        device = (self.zero.get("offload_optimizer") or {}).get("device", "none")
        return self.stage > 0 and (device != "none" or bool(self.zero.get("cpu_offload")))

    @property
    def has_half_weights(self) -> bool:
        return self.precision is Precision.BF16_WEIGHTS or (self.precision is Precision.FP16 and self.stage > 0)


def load_engine_config(settings: Settings, json_path: str | None = None) -> EngineConfig:
    """`json_path` is the command line's; the recipe's own is opened only with `use_deepspeed`."""
    train = settings.train_conf
    name = json_path or (train.deepspeed_config if train.use_deepspeed else None)
    if name:
        return merge(_read_json(name), settings, name)
    return merge({"zero_optimization": {"stage": 3 if train.use_fsdp else 0}}, settings, "")


def merge(given: dict[str, Any], settings: Settings, source: str) -> EngineConfig:
    train, values = settings.train_conf, _Json(_normalised(given), source)
    values.report_unused_keys()
    zero = values.section("zero_optimization")
    config = EngineConfig(
        stage=values.typed("zero_optimization.stage", zero.get("stage", 0), int),
        precision=_precision(values, train),
        accum_grad=values.pick("gradient_accumulation_steps", train, "accum_grad"),
        grad_clip=max(0.0, values.pick("gradient_clipping", train, "grad_clip")),
        grad_clip_type=train.grad_clip_type,
        optimizer=values.component("optimizer", given, settings, "optim"),
        scheduler=values.component("scheduler", given, settings, "scheduler"),
        zero=zero,
        loss_scaling={key: value for key, value in values.section("fp16").items() if key != "enabled"},
        passed_on={key: values.values[key] for key in _PASSED_ON if key in values.values},
    )
    _refuse_unsupported(config, source)
    return config


def _read_json(name: str) -> dict[str, Any]:
    shipped = {path.stem: path for folder in _SHIPPED for path in sorted(folder.glob("*.json"))}
    path = Path(name).expanduser()
    path = path if path.is_file() else shipped.get(name.removesuffix(".json"), path)
    if not path.is_file():
        raise UserError(f"DeepSpeed config not found: {name}. Shipped names: {', '.join(shipped)}")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            if keys.count(key) > 1:
                raise UserError(f"{path}: {key} is given twice")
        return dict(pairs)

    try:
        values = json.loads(read_text(path), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one JSON object")
    return values


def _normalised(value: Any) -> Any:
    """Without "auto", and with "16", 16.0 and "true" as what they mean, however a tool has saved them."""
    if isinstance(value, dict):
        return {key: _normalised(item) for key, item in value.items() if item not in ("auto", None)}
    if isinstance(value, str) and _SCALAR.fullmatch(value.strip().lower()):
        value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class _Json:
    values: dict[str, Any]
    source: str

    def typed(self, name: str, value: object, kind: type[T]) -> T:
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise UserError(f"{self.source}: {name}={value!r}: {error.errors()[0]['msg']}") from error

    def section(self, name: str) -> dict[str, Any]:
        return self.typed(name, self.values.get(name, {}), dict)

    def enabled(self, name: str) -> bool | None:
        value = self.section(name).get("enabled")
        return None if value is None else self.typed(f"{name}.enabled", value, bool)

    def pick(self, key: str, train: TrainSettings, setting: str) -> Any:
        ours = getattr(train, setting)
        theirs = self.typed(key, self.values.get(key, ours), type(ours))
        if theirs != ours and setting in train.model_fields_set:
            self.overrules(f"{key}={theirs:g}", f"train_conf.{setting}={ours:g}")
        return theirs

    def component(self, key: str, given: dict[str, Any], settings: Settings, setting: str) -> Component | None:
        section = self.section(key)
        if not section:
            return None
        if "type" not in section:
            raise UserError(f"{self.source}: {key} needs a type")
        recipe = settings.optim_conf | settings.scheduler_conf
        options = self.typed(f"{key}.params", section.get("params", {}), dict)
        for name, value in (given[key].get("params") or {}).items():
            if value == "auto" and _RECIPE_NAMES.get(name, name) in recipe:
                options[name] = recipe[_RECIPE_NAMES.get(name, name)]
        name, ours = getattr(settings, setting), getattr(settings, f"{setting}_conf")
        if key == "optimizer" and "lr" in ours:
            options.setdefault("lr", ours["lr"])
        same = key == "optimizer" and str(section["type"]).lower() == name and options == ours
        if not same and {setting, f"{setting}_conf"} & settings.model_fields_set:
            self.overrules(f"{key} {section['type']} {options}", f"{setting}={name} {ours}")
        return Component(str(section["type"]), options)

    def overrules(self, theirs: str, ours: str) -> None:
        log.warning(f"{theirs} in {self.source} wins over the recipe's {ours}")

    def report_unused_keys(self) -> None:
        known = [*_MERGED, *_BATCH_SIZES, *_PASSED_ON, "zero_optimization"]
        for key, value in self.values.items():
            if key in _BATCH_SIZES and value != 1:
                log.warning(f"{key}={value} in {self.source} is ignored: dataset_conf.batch_size sizes batches")
            elif key not in known:
                if match := closest(key, known):
                    raise UserError(f"{self.source}: {key} is not a setting. Did you mean {match}?")
                log.warning(f"{key} in {self.source} is ignored")


def _precision(values: _Json, train: TrainSettings) -> Precision:
    ours = Precision.FP16 if train.use_fp16 else Precision.BF16 if train.use_bf16 else Precision.FP32
    fp16, bf16 = values.enabled("fp16"), values.enabled("bf16" if "bf16" in values.values else "bfloat16")
    if fp16 and bf16:
        raise UserError(f"{values.source}: fp16 and bf16 are both enabled; choose one")
    if fp16 or bf16:
        theirs = Precision.FP16 if fp16 else Precision.BF16_WEIGHTS
    elif values.enabled("torch_autocast"):
        is_bf16 = values.section("torch_autocast").get("dtype", "bfloat16") in ("bfloat16", "bf16", "torch.bfloat16")
        theirs = Precision.BF16 if is_bf16 else Precision.FP16
    elif (train.use_fp16 and fp16 is False) or (train.use_bf16 and bf16 is False):
        theirs = Precision.FP32
    else:
        return ours
    agree = theirs is ours or (theirs is Precision.BF16_WEIGHTS and ours is Precision.BF16)
    if not agree and {"use_fp16", "use_bf16"} & train.model_fields_set:
        values.overrules(f"precision {theirs.value}", ours.value)
    return theirs


def _refuse_unsupported(config: EngineConfig, source: str) -> None:
    if config.stage not in range(4):
        raise UserError(f"{source}: zero_optimization.stage must be 0, 1, 2 or 3, not {config.stage}")
    if config.accum_grad < 1:
        raise UserError(f"{source}: gradient_accumulation_steps must be at least 1")
    if config.stage > 0 and config.grad_clip > 0 and config.grad_clip_type != 2:
        raise UserError(f"ZeRO stage {config.stage} clips by the 2-norm only. Use stage 0, or grad_clip_type=2.")
    # These keep state where a checkpoint could not be read back from.
    for key in ("offload_optimizer", "offload_param"):
        offload = config.zero.get(key, {})
        if not isinstance(offload, dict) or offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            raise UserError(f'{source}: {key} supports only {{"device": "cpu"}}, for the whole state')
    for key in ("zero_hpz_partition_size", "mics_shard_size", "zenflow", "zero_quantized_weights", "reflow"):
        if config.zero.get(key) not in (None, False, -1) and (key, config.zero[key]) != ("zero_hpz_partition_size", 1):
            raise UserError(f"{source}: zero_optimization.{key} is not supported; remove it")
