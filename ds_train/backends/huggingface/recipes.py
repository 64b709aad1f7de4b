"""The recipe of a model of transformers: its defaults, its own settings, and the copy in a model folder."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import yaml
from pydantic import ConfigDict, Field, ValidationError

from ds_train.checkpoint.exports import recipe_in
from ds_train.checkpoint.folder import NEWEST, RECIPE, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.config.field_types import Names
from ds_train.config.inheriting import laid_over, without_keys
from ds_train.config.parsing import describe_mistake, parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Section, Settings
from ds_train.resume.finding import folder_to_resume
from ds_train.utils.errors import UserError
from ds_train.utils.log import muted
from ds_train.utils.redaction import redacted
from ds_train.utils.text import read_text

# A run inherits these from the model that it tunes. Every other setting starts from its default.
PROMPT_KEYS = ("language", "task")
LORA_KEYS = ("lora_only", "lora_conf", "lora_bias")

_LORA_RATE = 1e-3
_WITH_A_WARM_UP = ("linear", "cosine", "warmuplr")

_ONLY_FOR_FUNASRS_MODELS = """
    scope_map excludes init_token_list dataset specaug specaug_conf normalize frontend frontend_conf tokenizer
    tokenizer_conf encoder_conf decoder_conf
""".split()


class LoraSettings(Section):
    """`lora_conf`, under peft's names."""

    model_config = ConfigDict(extra="forbid")

    r: int = Field(default=16, ge=1, le=4096)
    lora_alpha: float = Field(default=32, gt=0, allow_inf_nan=False)
    lora_dropout: float = Field(default=0, ge=0, lt=1)
    target_modules: Names = Field(default=["q_proj", "v_proj"], min_length=1)


class TransformersSettings(Section):
    """The recipe settings that this back end reads, in addition to `Settings`."""

    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    lora_only: bool = False
    lora_conf: LoraSettings | None = None
    lora_bias: Literal["none", "all", "lora_only"] = "none"
    seed: int = 0

    @classmethod
    def of(cls, recipe: Recipe) -> "TransformersSettings":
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


def with_defaults(recipe: Recipe, own_defaults: Recipe, *, in_bf16: bool) -> Recipe:
    """Return the recipe with defaults filled in: those that all these models share, and over them one kind's own."""
    scheduler = recipe.get("scheduler")
    shared = {
        "optim": "adamw",
        "optim_conf": {"weight_decay": 0.0},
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
        "dataset_conf": {"num_workers": 2, "max_source_length": 3000, "max_token_length": 10_000},
    }
    defaults = laid_over(shared, own_defaults)
    if TransformersSettings.of(recipe).lora:
        defaults["optim_conf"]["lr"] = _LORA_RATE
    return laid_over(defaults, recipe)


def refuse_funasrs_settings(recipe: Recipe) -> None:
    """Raise a UserError if the recipe has a setting that configures one of FunASR's classes."""
    unsupported = [key for key in _ONLY_FOR_FUNASRS_MODELS if recipe.get(key)]
    unsupported += [f"dataset_conf.{key}" for key in recipe["dataset_conf"] if str(key).startswith("preprocessor_")]
    if unsupported:
        raise UserError(f"{unsupported[0]} is for FunASR's models. Remove it to tune this one.")


def defaults_to_bf16(recipe: Recipe, *, on_a_gpu_that_has_it: bool) -> bool:
    """Return whether a recipe that names no precision trains in bf16. A resumed run carries on as it began."""
    settings = parsed_quietly(recipe)
    if {"use_bf16", "use_fp16"} & settings.train_conf.model_fields_set:
        return False
    return as_the_run_began(settings, "train_conf.use_bf16", if_new=on_a_gpu_that_has_it)


def parsed_quietly(recipe: Recipe) -> Settings:
    """Return an unfinished recipe's settings, without the warnings that start-up gives for the finished one."""
    with muted():
        return parse_settings(recipe)


def as_the_run_began(settings: Settings, name: str, *, if_new: bool) -> bool:
    """Return whether the run that is resumed had this setting on, or `if_new` if no run is resumed."""
    ledger = folder_to_resume(settings.output_dir, settings.train_conf.resume).ledger
    if not ledger.resume:
        return if_new
    return ledger.settings is not None and ledger.settings.values.get(name) == "true"


def of_resumed_run(settings: Settings) -> Recipe:
    """Return the stored recipe of the run that is resumed, or an empty one for a new run or a file that is cut off."""
    resumed = folder_to_resume(settings.output_dir, settings.train_conf.resume)
    stored = recipe_in(resumed.path) if resumed.ledger.resume else {}
    return stored if "init_param" in stored else {}  # the last key of a file that is whole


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
