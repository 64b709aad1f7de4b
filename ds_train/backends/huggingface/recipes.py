"""Whisper's recipe: its defaults, its own settings, and the copy that is stored in a model folder."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import yaml
from pydantic import ConfigDict, Field, ValidationError

from ds_train.checkpoint.folder import NEWEST, RECIPE, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.config.field_types import Names
from ds_train.config.inheriting import laid_over, without_keys
from ds_train.config.parsing import describe_mistake, parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Section, Settings
from ds_train.resume.finding import ledger_to_resume
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, muted
from ds_train.utils.redaction import redacted
from ds_train.utils.text import read_text

# A run inherits these from the model that it tunes. Every other setting starts from its default.
PROMPT_KEYS = ("language", "task")
LORA_KEYS = ("lora_only", "lora_conf", "lora_bias")

# The default learning rate is lower for a wider model. These are for tiny, base, small, medium and large.
_RATE_UP_TO_WIDTH = {384: 3e-5, 512: 2e-5, 768: 1e-5, 1024: 6e-6}
_PACKED_RATE_UP_TO_WIDTH = _RATE_UP_TO_WIDTH | {384: 4e-5}
_RATE_OF_THE_WIDEST = 5e-6
_PACKED_BETAS = [0.5, 0.999]  # a short run gains from less momentum than Adam's usual 0.9
_BATCH_SIZE_PACKED = 6  # this many sentences about fill one window, and more steps gain more than larger ones
_BATCH_SIZE_UNPACKED = 8
_LORA_RATE = 1e-3
_WITH_A_WARM_UP = ("linear", "cosine", "warmuplr")

# FunASR's script for Whisper has these under train_conf.
_MOVED_OUT_OF_TRAIN_CONF = {"output_dir": "", "lr": "optim_conf", "warmup_steps": "scheduler_conf"}
_ONLY_FOR_FUNASRS_MODELS = """
    scope_map excludes init_token_list dataset specaug specaug_conf normalize frontend frontend_conf tokenizer
    tokenizer_conf encoder_conf decoder_conf
""".split()


class FolderLanguage(str):
    """A `language` that was read from a model's folder, and not given with `--language`."""


class LoraSettings(Section):
    """`lora_conf`, under peft's names."""

    model_config = ConfigDict(extra="forbid")

    r: int = Field(default=16, ge=1, le=4096)
    lora_alpha: float = Field(default=32, gt=0, allow_inf_nan=False)
    lora_dropout: float = Field(default=0, ge=0, lt=1)
    target_modules: Names = Field(default=["q_proj", "v_proj"], min_length=1)


class WhisperSettings(Section):
    """The recipe settings that this back end reads, in addition to `Settings`."""

    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    lora_only: bool = False
    lora_conf: LoraSettings | None = None
    lora_bias: Literal["none", "all", "lora_only"] = "none"
    seed: int = 0

    @classmethod
    def of(cls, recipe: Recipe) -> "WhisperSettings":
        """Parse these settings from a recipe, and raise a UserError if one is invalid."""
        if recipe.get("language") is False:  # YAML reads `no`, the code of Norwegian, as false
            recipe = recipe | {"language": "no"}
        try:
            return cls(**recipe)
        except ValidationError as error:
            raise UserError(describe_mistake(error)) from error

    @property
    def lora(self) -> LoraSettings | None:
        """The LoRA settings, or None if the run does not use LoRA."""
        if self.lora_only:
            return self.lora_conf or LoraSettings()
        return self.lora_conf


def normalize_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe with `output_dir`, `lr` and `warmup_steps` moved from `train_conf` to their usual places.

    If a setting is given in both places, the usual place wins.
    """
    train_conf = recipe.get("train_conf") or {}
    moved = recipe | {"train_conf": without_keys(train_conf, _MOVED_OUT_OF_TRAIN_CONF)}
    for key, section in _MOVED_OUT_OF_TRAIN_CONF.items():
        if key not in train_conf:
            continue
        place = moved
        if section:
            place = moved[section] = dict(moved.get(section) or {})
        value = place.setdefault(key, train_conf[key])
        if value != train_conf[key]:
            usual_name = f"{section}.{key}".lstrip(".")
            log.warning(f"train_conf.{key}={train_conf[key]} is ignored, since {usual_name}={value} is set")
    return moved


def with_defaults(recipe: Recipe, width: int, *, packs: bool, in_bf16: bool) -> Recipe:
    """Return the recipe with Whisper's defaults filled in.

    The default learning rate depends on the model's `width`. A run that `packs` has its own batch size and optimizer
    options.
    """
    rates = _PACKED_RATE_UP_TO_WIDTH if packs else _RATE_UP_TO_WIDTH
    rate = next((rate for limit, rate in rates.items() if width <= limit), _RATE_OF_THE_WIDEST)
    if WhisperSettings.of(recipe).lora:
        rate = _LORA_RATE
    scheduler = recipe.get("scheduler")
    batch_size = _BATCH_SIZE_PACKED if packs else _BATCH_SIZE_UNPACKED
    defaults = {
        "optim": "adamw",
        "optim_conf": {"lr": rate, "weight_decay": 0.0} | ({"betas": _PACKED_BETAS} if packs else {}),
        "scheduler": scheduler if scheduler in _WITH_A_WARM_UP else "linear",
        "scheduler_conf": {"warmup_ratio": 0.1},
        "train_conf": {
            "max_epoch": 3,
            "grad_clip": 1.0,
            "log_interval": 10,
            "keep_nbest_models": 2,
            "avg_nbest_model": 2,
            "avg_keep_nbest_models_type": "wer",
        }
        | ({"use_bf16": True} if in_bf16 else {}),
        "dataset_conf": {
            "pack": packs,
            "batch_size": batch_size,
            "num_workers": 2,
            "max_source_length": 3000,
            "max_token_length": 10_000,
        },
    }
    return laid_over(defaults, recipe)


def check_for_training(recipe: Recipe) -> None:
    """Raise a UserError if a Whisper recipe has a FunASR-only setting, or a `batch_type` other than `example`."""
    unsupported = [key for key in _ONLY_FOR_FUNASRS_MODELS if recipe.get(key)]
    unsupported += [f"model_conf.{key}" for key in recipe.get("model_conf") or {} if key != "hub"]
    unsupported += [f"dataset_conf.{key}" for key in recipe["dataset_conf"] if str(key).startswith("preprocessor_")]
    if unsupported:
        raise UserError(f"{unsupported[0]} is for FunASR's models. Remove it to tune Whisper.")
    batch_type = recipe["dataset_conf"].get("batch_type", "example")
    if batch_type != "example":
        raise UserError(
            f"dataset_conf.batch_type={batch_type} does not suit Whisper, which pads every clip "
            "to 30 s. Remove it, and give dataset_conf.batch_size in utterances."
        )


def uses_packing(recipe: Recipe) -> bool:
    """Return `dataset_conf.pack`. If that is not set, a new run packs, and a resumed one carries on as it began."""
    settings = _parsed_quietly(recipe)
    if "pack" in settings.dataset_conf.model_fields_set:
        return settings.dataset_conf.pack
    return _as_the_run_began(settings, "dataset_conf.pack", if_new=True)


def defaults_to_bf16(recipe: Recipe, *, on_a_gpu_that_has_it: bool) -> bool:
    """Return whether a recipe that names no precision trains in bf16. A resumed run carries on as it began."""
    settings = _parsed_quietly(recipe)
    if {"use_bf16", "use_fp16"} & settings.train_conf.model_fields_set:
        return False
    return _as_the_run_began(settings, "train_conf.use_bf16", if_new=on_a_gpu_that_has_it)


def _parsed_quietly(recipe: Recipe) -> Settings:
    with muted():  # start-up parses the finished recipe, and warns then
        return parse_settings(recipe)


def _as_the_run_began(settings: Settings, name: str, *, if_new: bool) -> bool:
    """Return whether the run that is resumed had this setting on, or `if_new` if no run is resumed."""
    ledger = ledger_to_resume(settings.output_dir, settings.train_conf.resume)
    if not ledger.resume:
        return if_new
    return ledger.settings is not None and ledger.settings.values.get(name) == "true"


def stored_in(folder: Path) -> Recipe:
    """Return the config.yaml of an output folder or an export, or an empty recipe if the folder has none.

    Raise a UserError if the file is damaged.
    """
    with suppress(DamagedLedger):  # the model loads without the ledger
        RunFolder(folder).require_intact_assets()
    if not (folder / RECIPE).is_file():
        return {}
    with suppress(yaml.YAMLError):
        recipe = yaml.safe_load(read_text(folder / RECIPE))
        if isinstance(recipe, dict):
            return recipe
    raise UserError(f"{folder / RECIPE} is damaged: it does not hold a YAML mapping")


def only(recipe: Recipe, keys: tuple[str, ...]) -> Recipe:
    """Return the recipe's entries with these keys."""
    return {key: recipe[key] for key in keys if key in recipe}


def as_yaml(recipe: Recipe) -> str:
    """Return the recipe as YAML for an output folder, without secrets or this run's own paths.

    `init_param` comes last, so a file that ends with it is known to be complete.
    """
    stored = without_keys(recipe, ["model_path", "output_dir", "init_param"]) | {"init_param": NEWEST}
    return yaml.safe_dump(redacted(stored), sort_keys=False, allow_unicode=True)
