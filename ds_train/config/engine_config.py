"""Merges a DeepSpeed JSON with the recipe. Where both give a value the JSON wins; "auto" defers to the recipe."""

from dataclasses import dataclass
from typing import Any

from ds_train.config.settings import Settings, TrainSettings
from ds_train.config.zero_json import ZeroJson
from ds_train.utils.errors import UserError, closest
from ds_train.utils.log import log

# The JSON's top-level keys, grouped by how they are handled.
_READ_BY_US = """
    zero_optimization gradient_accumulation_steps gradient_clipping fp16 bf16 bfloat16 torch_autocast optimizer
    scheduler
""".split()
_PASSED_TO_DEEPSPEED = """
    steps_per_print wall_clock_breakdown communication_data_type prescale_gradients gradient_predivide_factor
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer comms_logger flops_profiler
""".split()
_IGNORED_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")

# What the recipe calls a scheduler option that the JSON leaves at "auto".
_RECIPE_NAMES = {"warmup_max_lr": "lr", "warmup_num_steps": "warmup_steps", "total_num_steps": "total_steps"}
_SCHEDULERS_WITH_OWN_RATE = ("WarmupDecayLR", "LRRangeTest", "OneCycle", "OneCycleLR", "CyclicLR")
_COMPONENT_KEYS = ("type", "params", "legacy_fusion")  # the last only chooses among DeepSpeed's kernels

# ZeRO options whose state could not be restored from a checkpoint, with the values that turn them off.
_OFF = (None, False, -1)
_UNSUPPORTED_OPTIONS = {
    "zero_hpz_partition_size": (*_OFF, 1),
    "mics_shard_size": _OFF,
    "zenflow": _OFF,
    "zero_quantized_weights": _OFF,
    "reflow": _OFF,
}


@dataclass(frozen=True)
class Component:
    """An optimizer or a scheduler that the JSON names."""

    name: str
    options: dict[str, Any]


@dataclass(frozen=True)
class EngineConfig:
    """The engine's settings, merged from the recipe and the JSON. Precision is decided in startup/precision.py."""

    json: ZeroJson
    seed: int
    stage: int
    accum_grad: int
    grad_clip: float  # 0 for no clipping
    grad_clip_type: float
    optimizer: Component | None  # None where the recipe's applies
    scheduler: Component | None
    zero_options: dict[str, Any]  # the JSON's `zero_optimization`
    loss_scale_options: dict[str, Any]  # the JSON's `fp16`
    other_options: dict[str, Any]  # passed to DeepSpeed unchanged

    @property
    def offloads_weights(self) -> bool:
        """Whether ZeRO stage 3 keeps the parameters in CPU memory."""
        offload = self.zero_options.get("offload_param") or {}
        return self.stage == 3 and offload.get("device", "none") != "none"

    @property
    def offloads(self) -> bool:
        """Whether the optimizer's state is kept in CPU memory."""
        if self.stage == 0:
            return False
        offload = self.zero_options.get("offload_optimizer") or {}
        return offload.get("device", "none") != "none" or bool(self.zero_options.get("cpu_offload"))


def load_engine_config(settings: Settings, json_path: str | None = None) -> EngineConfig:
    """Read and check the DeepSpeed JSON, and merge it with the recipe's settings.

    `json_path` comes from the command line. Without it, the recipe's `deepspeed_config` is read if `use_deepspeed` is
    set.
    """
    train_conf = settings.train_conf
    json = _choose_json(train_conf, json_path)
    _check_keys(json)

    zero_options = json.section("zero_optimization")
    config = EngineConfig(
        json=json,
        seed=settings.seed,
        stage=json.as_type("zero_optimization.stage", zero_options.get("stage", 0), int),
        accum_grad=_merge_number(json, "gradient_accumulation_steps", train_conf, "accum_grad"),
        grad_clip=max(0.0, _merge_number(json, "gradient_clipping", train_conf, "grad_clip")),
        grad_clip_type=train_conf.grad_clip_type,
        optimizer=_merge_optimizer(json, settings),
        scheduler=_merge_scheduler(json, settings),
        zero_options=zero_options,
        loss_scale_options={key: value for key, value in json.section("fp16").items() if key != "enabled"},
        other_options={key: json.values[key] for key in _PASSED_TO_DEEPSPEED if key in json.values},
    )
    _refuse_unsupported(config)
    return config


def _choose_json(train_conf: TrainSettings, json_path: str | None) -> ZeroJson:
    """Return the DeepSpeed JSON to use. Without one, return a default: stage 3 with `use_fsdp`, and otherwise 0."""
    if json_path:
        return ZeroJson.read(json_path)
    if train_conf.use_deepspeed and train_conf.deepspeed_config:
        return ZeroJson.read(train_conf.deepspeed_config)
    if train_conf.use_fsdp:
        return ZeroJson({"zero_optimization": {"stage": 3}})
    return ZeroJson({"zero_optimization": {"stage": 0}})


def _check_keys(json: ZeroJson) -> None:
    """Warn of top-level keys in the JSON that are ignored, and raise a UserError for one that looks misspelled."""
    known = [*_READ_BY_US, *_PASSED_TO_DEEPSPEED, *_IGNORED_BATCH_SIZES]
    for key, value in json.values.items():
        if key in _IGNORED_BATCH_SIZES and value != 1:
            log.warning(f"{key}={value} in {json.name} is ignored: dataset_conf.batch_size sizes batches")
        if key in known:
            continue
        match = closest(key, known)
        if match:
            raise UserError(f"{json.name}: {key} is not a setting. Did you mean {match}?")
        log.warning(f"{key} in {json.name} is ignored")


def _merge_number(json: ZeroJson, key: str, train_conf: TrainSettings, setting: str) -> Any:
    """Return the JSON's value for `key`, or else the recipe's for `setting`. Warn if both are set and differ."""
    in_recipe = getattr(train_conf, setting)
    merged = json.as_type(key, json.values.get(key, in_recipe), type(in_recipe))
    if merged != in_recipe and setting in train_conf.model_fields_set:
        json.warn_of_conflict(f"{key}={merged:g}", f"train_conf.{setting}={in_recipe:g}")
    return merged


def _merge_optimizer(json: ZeroJson, settings: Settings) -> Component | None:
    """Return the name and options of the JSON's optimizer, or None, and warn of recipe values that it overrides.

    A missing `lr` is taken from the recipe.
    """
    optimizer = _read_component(json, "optimizer", settings)
    if optimizer is None:
        return None
    if "lr" in settings.optim_conf:
        optimizer.options.setdefault("lr", settings.optim_conf["lr"])

    dropped = _dropped_values("optim_conf", settings.optim_conf, optimizer.options)
    if "optim" in settings.model_fields_set and optimizer.name.lower() != settings.optim:
        dropped.insert(0, f"optim={settings.optim}")
    if dropped:
        json.warn_of_conflict(f"optimizer {optimizer.name} {optimizer.options}", ", ".join(dropped))
    return optimizer


def _merge_scheduler(json: ZeroJson, settings: Settings) -> Component | None:
    """Return the name and options of the JSON's scheduler, or None, and warn of recipe values that it overrides."""
    scheduler = _read_component(json, "scheduler", settings)
    if scheduler is None:
        return None
    in_effect = {_RECIPE_NAMES.get(name, name): value for name, value in scheduler.options.items()}
    dropped = _dropped_values("scheduler_conf", settings.scheduler_conf, in_effect)
    if "scheduler" in settings.model_fields_set:  # FunASR's class has another curve, even under the same name
        dropped.insert(0, f"scheduler={settings.scheduler}")
    if "lr" in settings.optim_conf and _sets_own_rate(scheduler):
        dropped += _dropped_values("optim_conf", {"lr": settings.optim_conf["lr"]}, in_effect)
    if dropped:
        json.warn_of_conflict(f"scheduler {scheduler.name} {scheduler.options}", ", ".join(dropped))
    return scheduler


def _sets_own_rate(scheduler: Component) -> bool:
    """Return whether the scheduler overwrites the optimizer's learning rate instead of scaling it."""
    return scheduler.name in _SCHEDULERS_WITH_OWN_RATE or "warmup_max_lr" in scheduler.options


def _dropped_values(section: str, in_recipe: dict[str, Any], in_effect: dict[str, Any]) -> list[str]:
    """Return a list of `section.name=value`, for each option in `in_recipe` that `in_effect` lacks or changes."""
    dropped = [name for name, value in in_recipe.items() if in_effect.get(name) != value]
    return [f"{section}.{name}={in_recipe[name]}" for name in dropped]


def _read_component(json: ZeroJson, key: str, settings: Settings) -> Component | None:
    """Return the name and options of the JSON's optimizer or scheduler, or None if it has none.

    An option that is "auto" takes the recipe's value.
    """
    section = json.section(key)
    if not section:
        return None
    if "type" not in section:
        raise UserError(f"{json.name}: {key} needs a type")
    for name, value in section.items():
        if name not in _COMPONENT_KEYS:
            log.warning(f"{key}.{name}={value} in {json.name} is ignored: options belong under {key}.params")

    options = json.as_type(f"{key}.params", section.get("params", {}), dict)
    options_as_written = json.as_written[key].get("params") or {}
    recipe_options = settings.optim_conf | settings.scheduler_conf
    for name, value in options_as_written.items():
        recipe_name = _RECIPE_NAMES.get(name, name)
        if value == "auto" and recipe_name in recipe_options:
            options[name] = recipe_options[recipe_name]
    return Component(str(section["type"]), options)


def _refuse_unsupported(config: EngineConfig) -> None:
    """Raise a UserError for a ZeRO stage, accumulation, clipping or offload option that the engine cannot run."""
    file = config.json.name
    if config.stage not in range(4):
        raise UserError(f"{file}: zero_optimization.stage must be 0, 1, 2 or 3, not {config.stage}")
    if config.accum_grad < 1:
        raise UserError(f"{file}: gradient_accumulation_steps must be at least 1")
    if config.stage > 0 and config.grad_clip > 0 and config.grad_clip_type != 2:
        raise UserError(f"ZeRO stage {config.stage} clips by the 2-norm only. Use stage 0, or grad_clip_type=2.")

    # A checkpoint could not be read back from NVMe, or from state that is only partly offloaded.
    for key in ("offload_optimizer", "offload_param"):
        offload = config.zero_options.get(key, {})
        if not isinstance(offload, dict) or offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            raise UserError(f'{file}: {key} supports only {{"device": "cpu"}}, for the whole state')

    for key, harmless_values in _UNSUPPORTED_OPTIONS.items():
        if config.zero_options.get(key) not in harmless_values:
            raise UserError(f"{file}: zero_optimization.{key} is not supported; remove it")
