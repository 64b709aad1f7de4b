"""Reads the config and the processor of any kind of model, and gives the text of the files that store them again."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, GenerationConfig

from ds_train.backends.huggingface.model_folder import GENERATION_CONFIG, VOCABULARY_FILES, as_json, read_json
from ds_train.backends.names import CONFIG
from ds_train.utils.errors import UserError, one_line, unknown_name_error

_REGULARIZATION = re.compile(r"dropout|layerdrop|^mask_(time|feature)_|^apply_spec_augment$")
_NOT_TO_COPY = re.compile(r"auto_map|_path$|_file$|is_local|local_files_only")  # code to import, and paths
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def read_part(part: str, from_pretrained: Callable[..., Any], folder: Path, **options: Any) -> Any:
    """Return one part of a model folder, such as its tokenizer, or raise a UserError that names the part."""
    try:
        return from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # a file that is missing or damaged can fail in any way
        raise UserError(
            f"cannot read the {part} in {folder}: {one_line(error)}\n"
            "  If the folder lacks it, save it there from the model that this one was tuned from, with save_pretrained."
        ) from error


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder has a tokenizer's vocabulary."""
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def require_tokenizer(folder: Path) -> None:
    """Raise a UserError if the folder has no tokenizer, for which transformers may make up an empty one."""
    if not has_tokenizer(folder):
        raise UserError(
            f"{folder} has no tokenizer. Save that of the model that this one was tuned from into the folder: "
            "AutoProcessor.from_pretrained(BASE_MODEL).save_pretrained(FOLDER)"
        )


def read_processor(folder: Path) -> Any:
    """Return the folder's processor, which holds the tokenizer and the feature extractor."""
    require_tokenizer(folder)
    return read_part("processor", AutoProcessor.from_pretrained, folder)


def read_config(folder: Path) -> Any:
    """Return the folder's config, for fp32 weights."""
    config = read_part("config", AutoConfig.from_pretrained, folder)
    for section in _sections(config):
        section.dtype = "float32"  # transformers would round our weights to the dtype that config.json names
    return config


def regularization_of(config: Any) -> dict[str, Any]:
    """Return the config's rates of dropout and masking by name, from all of its parts."""
    sections = [section.to_dict() for section in _sections(config)]
    return {key: value for values in sections for key, value in values.items() if _REGULARIZATION.search(key)}


def set_regularization(config: Any, values: Mapping[str, Any]) -> None:
    """Set rates of dropout and masking in every part of the config that has them. Refuse other keys and bad values."""
    known = regularization_of(config)
    for key, value in values.items():
        if key not in known:
            raise unknown_name_error("model_conf", key, known)
        checked = _checked(key, value, known[key])
        for section in _sections(config):
            if key in vars(section):
                setattr(section, key, checked)
    if getattr(config, "mask_feature_prob", 0) and config.mask_feature_length > config.hidden_size:
        raise UserError(f"model_conf.mask_feature_length may be at most the model's width, {config.hidden_size}")


def _checked(key: str, value: Any, models_own: Any) -> bool | int | float:
    """Return the value of a switch, a count or a rate, or raise a UserError if it is not one."""
    if isinstance(models_own, bool) or key.endswith(("length", "masks")):
        lowest = 1 if key.endswith("length") else 0
        if type(value) is not type(models_own) or value < lowest:
            raise UserError(f"model_conf.{key}={value!r}: give a value like the model's own, which is {models_own}")
        return value
    if type(value) not in (int, float) or not 0 <= value < 1:
        raise UserError(f"model_conf.{key}={value!r}: give a number that is at least 0, and under 1")
    return float(value)


def greedy_generation(folder: Path, config: Any, **limits: int) -> GenerationConfig:
    """Return the settings for greedy decoding, with the folder's special tokens and these limits on length."""
    stored = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else {}
    sources = [stored, config.to_dict(), config.get_text_config().to_dict()]
    ids = {key: next((each[key] for each in sources if each.get(key) is not None), None) for key in _SPECIAL_IDS}
    return GenerationConfig(num_beams=1, do_sample=False, **ids, **limits)


def saved_files(*parts: Any) -> dict[str, str]:
    """Return the text of each file that the parts' `save_pretrained` writes, without paths or code to import."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        files = {
            path.name: path.read_text(encoding="utf-8") for path in sorted(Path(folder).iterdir()) if path.is_file()
        }
    return {name: as_json(_copied(json.loads(text))) if name.endswith(CONFIG) else text for name, text in files.items()}


def _sections(config: Any) -> Iterator[Any]:
    """Yield the config, and those of its parts, such as an encoder's."""
    yield config
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            yield from _sections(getattr(config, name))


def _copied(values: Any) -> Any:
    """Return the values of a config file without the keys that are not to be copied, at any depth."""
    if not isinstance(values, dict):
        return values
    return {key: _copied(value) for key, value in values.items() if not _NOT_TO_COPY.search(key)}
