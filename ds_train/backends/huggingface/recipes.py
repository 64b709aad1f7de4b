"""Whisper's recipe: its defaults, the settings that only it has, and the copy that a folder keeps."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import yaml
from pydantic import ConfigDict, Field, ValidationError

from ds_train.checkpoint.folder import NEWEST, RECIPE, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.config.field_types import Names
from ds_train.config.inheriting import laid_over, without_keys
from ds_train.config.parsing import describe_mistake
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Section
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.redaction import redacted
from ds_train.utils.text import read_text

# What a model keeps when it is tuned again. All else starts from the defaults.
PROMPT_KEYS = ("language", "task")
LORA_KEYS = ("lora_only", "lora_conf", "lora_bias")

# A wider model takes a lower rate. These are for tiny, base, small, medium and large.
_RATE_UP_TO_WIDTH = {384: 3e-5, 512: 2e-5, 768: 1e-5, 1024: 6e-6}
_RATE_OF_THE_WIDEST = 5e-6
_LORA_RATE = 1e-3
_WITH_A_WARM_UP = ("linear", "cosine", "warmuplr")

# FunASR's script for Whisper has these under train_conf.
_MOVED_OUT_OF_TRAIN_CONF = {"output_dir": "", "lr": "optim_conf", "warmup_steps": "scheduler_conf"}
_ONLY_FOR_FUNASRS_MODELS = """
    scope_map excludes init_token_list dataset specaug specaug_conf normalize frontend frontend_conf tokenizer
    tokenizer_conf encoder_conf decoder_conf
""".split()


class FolderLanguage(str):
    """A `language` that was read from a model's folder, unlike one that a command's `--language` gave."""


class LoraSettings(Section):
    """`lora_conf`, under peft's names."""

    model_config = ConfigDict(extra="forbid")

    r: int = Field(default=16, ge=1, le=4096)
    lora_alpha: float = Field(default=32, gt=0, allow_inf_nan=False)
    lora_dropout: float = Field(default=0, ge=0, lt=1)
    target_modules: Names = Field(default=["q_proj", "v_proj"], min_length=1)


class WhisperSettings(Section):
    """What this back end reads of a recipe, beside `Settings`."""

    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    lora_only: bool = False
    lora_conf: LoraSettings | None = None
    lora_bias: Literal["none", "all", "lora_only"] = "none"
    seed: int = 0

    @classmethod
    def of(cls, recipe: Recipe) -> "WhisperSettings":
        if recipe.get("language") is False:  # YAML reads Norwegian's code so
            recipe = recipe | {"language": "no"}
        try:
            return cls(**recipe)
        except ValidationError as error:
            raise UserError(describe_mistake(error)) from error

    @property
    def lora(self) -> LoraSettings | None:
        if self.lora_only:
            return self.lora_conf or LoraSettings()
        return self.lora_conf


def normalize_recipe(recipe: Recipe) -> Recipe:
    """Where a setting is given in both places, the usual one wins."""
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


def with_defaults(recipe: Recipe, width: int) -> Recipe:
    rate = next((rate for limit, rate in _RATE_UP_TO_WIDTH.items() if width <= limit), _RATE_OF_THE_WIDEST)
    if WhisperSettings.of(recipe).lora:
        rate = _LORA_RATE
    scheduler = recipe.get("scheduler")
    defaults = {
        "optim": "adamw",
        "optim_conf": {"lr": rate, "weight_decay": 0.0},
        "scheduler": scheduler if scheduler in _WITH_A_WARM_UP else "linear",
        "scheduler_conf": {"warmup_ratio": 0.1},
        "train_conf": {
            "max_epoch": 3,
            "grad_clip": 1.0,
            "log_interval": 10,
            "keep_nbest_models": 2,
            "avg_nbest_model": 2,
            "avg_keep_nbest_models_type": "wer",
        },
        "dataset_conf": {"batch_size": 8, "num_workers": 2, "max_source_length": 3000, "max_token_length": 10_000},
    }
    return laid_over(defaults, recipe)


def check_for_training(recipe: Recipe) -> None:
    foreign = [key for key in _ONLY_FOR_FUNASRS_MODELS if recipe.get(key)]
    foreign += [f"model_conf.{key}" for key in recipe.get("model_conf") or {} if key != "hub"]
    foreign += [f"dataset_conf.{key}" for key in recipe["dataset_conf"] if str(key).startswith("preprocessor_")]
    if foreign:
        raise UserError(f"{foreign[0]} is for FunASR's models. Remove it to tune Whisper.")
    batch_type = recipe["dataset_conf"].get("batch_type", "example")
    if batch_type != "example":
        raise UserError(
            f"dataset_conf.batch_type={batch_type} does not suit Whisper, which pads every clip "
            "to 30 s. Remove it, and give dataset_conf.batch_size in utterances."
        )


def stored_in(folder: Path) -> Recipe:
    """Of an output folder or an export. Any other folder has none."""
    with suppress(DamagedLedger):  # the model does not depend on it
        RunFolder(folder).require_whole_assets()
    if not (folder / RECIPE).is_file():
        return {}
    with suppress(yaml.YAMLError):
        recipe = yaml.safe_load(read_text(folder / RECIPE))
        if isinstance(recipe, dict):
            return recipe
    raise UserError(f"{folder / RECIPE} is damaged")


def only(recipe: Recipe, keys: tuple[str, ...]) -> Recipe:
    return {key: recipe[key] for key in keys if key in recipe}


def as_text(recipe: Recipe) -> str:
    """For an output folder. A file that ends with `init_param` is known to be whole."""
    stored = without_keys(recipe, ["model_path", "output_dir", "init_param"]) | {"init_param": NEWEST}
    return yaml.safe_dump(redacted(stored), sort_keys=False, allow_unicode=True)
