"""The allow-list: which of the files that a recipe names are needed to load its model. No other file is ever copied."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ds_train.config.recipe import Recipe

KeyPath = tuple[str | int, ...]  # leads to a value in the recipe, such as ("tokenizer_conf", "token_list")

# The settings from which FunASR's tokenizers, frontends and models read a file, or a pretrained model's folder.
_FILE_KEYS = """
    token_list token_lists seg_dict seg_dicts seg_dict_file bpemodel non_linguistic_symbols vocab_path encoding_path
    jieba_usr_dict cmvn_file stats_file filters_path lm_file hotword init_param_path remote_code
""".split()
_FOLDER_KEYS = ("init_param_path", "audio_encoder", "encoder")
_SECTIONS_OF_TRAINING = ("train_conf", "dataset_conf", "optim_conf", "scheduler_conf")
_LOOKS_LIKE_A_FILE_KEY = re.compile(r".*_(file|path|dict|symbols)")

# What Hugging Face and FunASR read in a pretrained model's folder.
_CONFIG_PATTERNS = """
    config.json generation_config.json preprocessor_config.json config.yaml configuration.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja
    chat_template.json vocab.json vocab.txt merges.txt *.tiktoken *.model tokens.txt tokens.json seg_dict am.mvn
    configuration_*.py modeling_*.py tokenization_*.py
""".split()
_WEIGHT_PATTERNS = """
    model*.safetensors model.safetensors.index.json pytorch_model*.bin pytorch_model.bin.index.json model.pt
""".split()


def needed_paths(recipe: Recipe, names_in_own_code: Collection[str] = ()) -> Iterator[tuple[KeyPath, Path]]:
    """Each file or folder that exists, and that FunASR's classes or the user's own read to build the model."""
    for keys, value in texts_in(recipe):
        path = Path(value)
        if name_of(keys) == "remote_code":
            path = Path(value.removesuffix(".py") + ".py")
        exists = os.path.exists(path)  # noqa: PTH110  (`Path.exists` raises for a text that is too long to be a name)
        if path.name and exists and _is_needed(keys, value, path, names_in_own_code):
            yield keys, path.resolve()


def files_in(folder: Path, keys: KeyPath, *, with_weights: bool) -> list[Path]:
    """Of a pretrained model's folder, what its library reads. Of one that the user's own class reads, every file."""
    if name_of(keys) not in _FOLDER_KEYS:
        return [file for file in sorted(folder.rglob("*")) if file.is_file() and not _is_hidden(file, folder)]
    patterns = _CONFIG_PATTERNS
    if with_weights:
        patterns = _CONFIG_PATTERNS + _WEIGHT_PATTERNS
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def texts_in(value: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Each string in the recipe that could be a path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from texts_in(item, (*keys, key))
    elif isinstance(value, list):
        if keys[-1] != "token_list":  # given as a list, it holds the tokens themselves
            for position, item in enumerate(value):
                yield from texts_in(item, (*keys, position))
    elif isinstance(value, str):
        yield keys, value


def name_of(keys: KeyPath) -> str:
    """The setting's own name, also for an item of a list."""
    names = [key for key in keys if isinstance(key, str)]
    return "".join(names[-1:])


def is_read_by_funasr(keys: KeyPath) -> bool:
    return name_of(keys) in (*_FILE_KEYS, *_FOLDER_KEYS)


def _is_needed(keys: KeyPath, value: str, path: Path, names_in_own_code: Collection[str]) -> bool:
    name = name_of(keys)
    section = str(keys[0])
    if section in ("train_conf", "model", "train_data_set_list", "valid_data_set_list"):
        return False
    if name in _FILE_KEYS and not path.is_dir():
        return True
    if name in _FOLDER_KEYS:
        return name == "init_param_path" or "/" in value  # `encoder` is usually a class's name

    # The user's own class may read any setting. But a dataset's are data, and so is a folder at the top level.
    if name not in names_in_own_code or section in _SECTIONS_OF_TRAINING:
        return False
    if path.is_dir() and len(keys) == 1:
        return False
    return path.is_absolute() or bool(_LOOKS_LIKE_A_FILE_KEY.fullmatch(name))


def _is_hidden(file: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in file.relative_to(folder).parts)
