"""Turns a recipe into typed settings, and points out the keys that nothing will read."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from ds_train.config.recipe import Recipe
from ds_train.config.settings import DataSettings, Settings, TrainSettings
from ds_train.utils.errors import UserError, closest
from ds_train.utils.log import log
from ds_train.utils.redaction import remember_secrets

_ALSO_AT_TOP_LEVEL = ("use_deepspeed", "deepspeed_config", "use_fsdp")
# These are accepted and ignored. FunASR never reads the first three, and the engine does not need the others.
_HARMLESS_TRAIN_KEYS = [
    "avg_checkpoint_interval",
    "best_model_criterion",
    "val_scheduler_criterion",
    "find_unused_parameters",
    "use_ddp",
]
# FunASR's own classes read these, or stock recipes carry them.
_FUNASR_KEYS = """
    model model_path model_revision hub check_latest is_training disable_update disable_log disable_pbar log_level
    ncpu ngpu debug use_ddp fp16 bf16 config normalize specaug frontend tokenizer encoder decoder predictor llm
    token_lists seg_dicts token_list vocab_size input_size batch_size ctc_weight ctc_vocab_size ctc_tokenizer
    detach_ctc_decoder decoding_ctc_weight beam_size keywords language jieba_usr_dict batch_size_s
    max_length max_new_tokens chunk_size audio_encoder audio_adaptor adaptor seaco_decoder ctc_decoder ctc_conf
""".split()
_FUNASR_DATA_KEYS = """
    buffer_size dataloader persistent_workers preprocessor_speech preprocessor_text preprocessor_noise retry seaco_id
    int_pad_value float_pad_value sos eos prompt prompt_classes batch_size_scale_ratio_max batch_size_token_max
    audio_adaptor_downsample_rate audio_encoder_downsample_rate audio_downsample_rate multiturn_num_max do_think
    sys_prompt use_dynamic_output_ratio ctc_tokenizer min_token_length rank_split save_meta
""".split()


def parse_settings(recipe: Mapping[str, Any]) -> Settings:
    """Return a recipe's typed settings, or raise a UserError for an invalid value.

    A key of `train_conf` that looks like a misspelled setting is an error too. Other unknown keys are ignored.
    """
    remember_secrets(recipe)
    train_conf = _section(recipe, "train_conf")
    for key in _ALSO_AT_TOP_LEVEL:
        if key in recipe:
            train_conf[key] = recipe[key]

    for key in _unknown_train_keys(train_conf):
        match = closest(key, TrainSettings.model_fields)
        if match:
            raise UserError(f"train_conf.{key} is not a setting. Did you mean train_conf.{match}?")

    values = {**recipe, "train_conf": train_conf, "dataset_conf": _section(recipe, "dataset_conf")}
    try:
        return Settings(**values)
    except ValidationError as error:
        raise UserError(describe_mistake(error)) from error


def unknown_keys(recipe: Mapping[str, Any], back_ends_keys: Sequence[str] = ()) -> list[str]:
    """Return the dotted names in a recipe that neither the trainer nor FunASR's stock classes read."""
    top_level_keys = [*Settings.model_fields, *_ALSO_AT_TOP_LEVEL, *_FUNASR_KEYS, *back_ends_keys]
    data_keys = [*DataSettings.model_fields, *_FUNASR_DATA_KEYS]
    return [
        *(f"train_conf.{key}" for key in _unknown_train_keys(_section(recipe, "train_conf"))),
        *_unknown_keys(recipe, top_level_keys),
        *(f"dataset_conf.{key}" for key in _unknown_keys(_section(recipe, "dataset_conf"), data_keys)),
    ]


def warn_of_unknown_keys(recipe: Mapping[str, Any], back_ends_keys: Sequence[str] = ()) -> None:
    """Log a warning for each key in the recipe that nothing reads."""
    for key in unknown_keys(recipe, back_ends_keys):
        log.warning(f"{key} is not a setting of the trainer.")


def describe_mistake(error: ValidationError) -> str:
    """Return pydantic's first validation error as "setting=value: reason"."""
    problem = error.errors()[0]
    depth = 3 if problem["loc"][:1] in (("dataset_conf",), ("optim_groups",)) else 2  # they have sections of their own
    setting = ".".join(map(str, problem["loc"][:depth]))
    if not isinstance(problem["input"], Mapping):
        setting += f"={problem['input']!r}"
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{setting}: {reason}"


def _section(recipe: Mapping[str, Any], name: str) -> Recipe:
    """Return a copy of one section of the recipe, empty if it is missing. Raise a UserError if it is not a mapping."""
    section = recipe.get(name) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"{name} must be a mapping of settings, not {section!r}")
    return {str(key): value for key, value in section.items()}


def _unknown_train_keys(train_conf: Recipe) -> list[str]:
    """Return the keys of `train_conf` that are neither settings nor FunASR keys that are safe to ignore."""
    known = {*TrainSettings.model_fields, *_HARMLESS_TRAIN_KEYS, "disable_gpu_cache"}
    return [key for key in train_conf if key not in known]


def _unknown_keys(section: Mapping[str, Any], known: Sequence[str]) -> list[str]:
    """Return the keys of a section that are not in `known`.

    Recipes give a component as a pair of keys, `x` and `x_conf`, so any such pair counts as known.
    """
    keys = [str(key) for key in section]
    components = {key for key in keys if f"{key}_conf" in keys}
    component_options = {f"{key}_conf" for key in [*keys, *known]}
    accepted = {*known, *components, *component_options}
    return [key for key in keys if key not in accepted]
