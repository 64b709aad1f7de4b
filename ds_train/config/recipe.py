"""Reads a YAML recipe and its overrides with Hydra, and checks the result."""

import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from ds_train.config.settings import DataSettings, Settings, TrainSettings
from ds_train.errors import UserError, closest, one_line
from ds_train.log import log
from ds_train.text import read_text

Recipe = dict[str, Any]

_ALSO_AT_TOP_LEVEL = ("use_deepspeed", "deepspeed_config", "use_fsdp")
# These need no effect: FunASR never reads the first three, and the engine makes the others needless.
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
    detach_ctc_decoder decoding_ctc_weight beam_size keywords language jieba_usr_dict
    max_length max_new_tokens chunk_size audio_encoder audio_adaptor adaptor seaco_decoder ctc_decoder
""".split()
_FUNASR_DATA_KEYS = """
    buffer_size dataloader persistent_workers preprocessor_speech preprocessor_text preprocessor_noise retry seaco_id
    int_pad_value float_pad_value sos eos prompt prompt_classes batch_size_scale_ratio_max batch_size_token_max
    audio_adaptor_downsample_rate audio_encoder_downsample_rate audio_downsample_rate multiturn_num_max do_think
    sys_prompt use_dynamic_output_ratio ctc_tokenizer min_token_length rank_split save_meta
""".split()


def load_recipe(config_path: str | None, config_name: str | None, overrides: Sequence[str]) -> Recipe:
    try:
        # Hydra reads only UTF-8, so it gets a decoded copy of the recipe, beside links to its neighbours.
        with tempfile.TemporaryDirectory() as folder, hydra.initialize_config_dir(folder, version_base=None):
            if config_name:
                _mirror(_find_recipe(config_path, config_name), Path(folder) / "ds_train_recipe.yaml")
            composed = hydra.compose("ds_train_recipe" if config_name else None, list(overrides))
            recipe: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OverrideParseException as error:
        raise UserError(
            f"cannot read the override {error.override}\n"
            "  Write ++key=value, and quote a value with special characters: ++key=\"'a b,c'\""
        ) from error
    except RecursionError:
        raise UserError(f"recipe {config_name}: nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"recipe {config_name}, line {line}: not valid YAML: {error.problem}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise UserError(f"cannot read the recipe: {one_line(error)}") from error
    return recipe


def _find_recipe(config_path: str | None, config_name: str) -> Path:
    # FunASR resolves a relative folder against its script; people expect the current folder.
    folders = [base / (config_path or "") for base in (Path.cwd(), Path(sys.argv[0]).resolve().parent)]
    for folder in folders:
        for name in (config_name, f"{config_name}.yaml", f"{config_name}.yml"):
            if (folder / name).is_file():
                return (folder / name).absolute()
    match = closest(config_name, (path.stem for path in folders[0].glob("*.yaml")))
    raise UserError(f"recipe {config_name} not found in {folders[0]}." + (f" Did you mean {match}?" if match else ""))


def _mirror(recipe: Path, copy: Path) -> None:
    for neighbour in recipe.parent.iterdir():
        if neighbour.name != copy.name and (neighbour.suffix == ".yaml" or neighbour.is_dir()):
            (copy.parent / neighbour.name).symlink_to(neighbour)
    copy.write_text(read_text(recipe), encoding="utf-8")


def parse_settings(recipe: Mapping[str, Any]) -> Settings:
    train_conf = _section(recipe, "train_conf") | {key: recipe[key] for key in _ALSO_AT_TOP_LEVEL if key in recipe}
    for key in _unknown_train_keys(train_conf):
        if match := closest(key, TrainSettings.model_fields):
            raise UserError(f"train_conf.{key} is not a setting. Did you mean train_conf.{match}?")
    try:
        return Settings(**{**recipe, "train_conf": train_conf, "dataset_conf": _section(recipe, "dataset_conf")})
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"][:2]))
        value = "" if isinstance(problem["input"], Mapping) else f"={problem['input']!r}"
        raise UserError(f"{name}{value}: {problem['msg'].removeprefix('Value error, ')}") from error


def warn_of_unknown_keys(recipe: Mapping[str, Any]) -> None:
    for key in _unknown_train_keys(_section(recipe, "train_conf")):
        _warn(f"train_conf.{key}", key, Settings.model_fields)
    known = [*Settings.model_fields, *_ALSO_AT_TOP_LEVEL, *_FUNASR_KEYS, "ctc_conf"]
    for key in _unknown_keys(recipe, known):
        _warn(key, key, [*known, *(f"train_conf.{name}" for name in TrainSettings.model_fields if name == key)])
    known = [*DataSettings.model_fields, *_FUNASR_DATA_KEYS]
    for key in _unknown_keys(_section(recipe, "dataset_conf"), known):
        _warn(f"dataset_conf.{key}", key, known)


def _section(recipe: Mapping[str, Any], name: str) -> Recipe:
    section = recipe.get(name) or {}
    if not isinstance(section, Mapping):
        raise UserError(f"{name} must be a mapping of settings, not {section!r}")
    return {str(key): value for key, value in section.items()}


def _unknown_train_keys(train_conf: Recipe) -> list[str]:
    known = {*TrainSettings.model_fields, *_HARMLESS_TRAIN_KEYS, "disable_gpu_cache"}
    return [key for key in train_conf if key not in known]


def _unknown_keys(section: Mapping[str, Any], known: Sequence[str]) -> list[str]:
    """A component is known by its pair: `x` with `x_conf`."""
    keys = [str(key) for key in section]
    paired = {key for key in keys if f"{key}_conf" in keys} | {f"{key}_conf" for key in [*keys, *known]}
    return [key for key in keys if key not in known and key not in paired]


def _warn(name: str, key: str, known: Iterable[str]) -> None:
    names = list(known)
    match = f"train_conf.{key}" if f"train_conf.{key}" in names else closest(key, names)
    log.warning(f"{name} is not a setting of the trainer." + (f" Did you mean {match}?" if match else ""))
