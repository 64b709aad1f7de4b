"""Decides which of the files that a recipe names are needed to load its model. No other file is ever copied."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ds_train.backends.funasr.loading.own_code import OwnCode, code_file
from ds_train.config.recipe import Recipe

KeyPath = tuple[str | int, ...]  # leads to a value in the recipe, such as ("tokenizer_conf", "token_list")

# The settings from which FunASR's tokenizers, frontends and models read a file, or a pretrained model's folder.
_FILE_KEYS = """
    token_list token_lists seg_dict seg_dicts seg_dict_file bpemodel non_linguistic_symbols vocab_path encoding_path
    jieba_usr_dict cmvn_file stats_file filters_path lm_file hotword init_param_path remote_code
""".split()
_FOLDER_KEYS = ("init_param_path", "audio_encoder", "encoder")
_NEVER_COPIED = ("train_conf", "model", "train_data_set_list", "valid_data_set_list")

# What Hugging Face and FunASR read in a pretrained model's folder, partly from outside Python.
_CONFIG_PATTERNS = """
    config.json generation_config.json preprocessor_config.json config.yaml configuration.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja
    chat_template.json vocab.json vocab.txt merges.txt *.tiktoken *.model tokens.txt tokens.json seg_dict am.mvn
    configuration_*.py modeling_*.py tokenization_*.py
""".split()
_WEIGHT_PATTERNS = """
    model*.safetensors model.safetensors.index.json pytorch_model*.bin pytorch_model.bin.index.json model.pt
""".split()
_MARKS_OF_A_PRETRAINED_MODEL = ("config.json", "tokenizer_config.json", "configuration.json")


def needed_paths(recipe: Recipe, own_code: OwnCode) -> Iterator[tuple[KeyPath, Path]]:
    """Yield (keys, absolute path) for each existing file or folder of the recipe that the model needs to load."""
    for keys, value in strings_in(recipe):
        path = Path(value)
        if setting_name(keys) == "remote_code":
            path = Path(value.removesuffix(".py") + ".py")
        exists = os.path.exists(path)  # noqa: PTH110  (`Path.exists` raises for a text that is too long to be a name)
        if not (path.name and exists) or keys[0] in _NEVER_COPIED:
            continue
        if _is_needed_by_funasr(keys, path) or _is_needed_by_own_code(keys, path, own_code):
            yield keys, code_file(path) if setting_name(keys) == "remote_code" else _absolute(path)


def files_in(folder: Path, keys: KeyPath, own_code: OwnCode, *, with_weights: bool) -> list[Path]:
    """Return the files to copy from a needed folder.

    These are the files that the user's code opened and, for a pretrained model's folder, those that its library reads.
    """
    files = own_code.opened_in(folder)
    if is_pretrained_model(folder, keys, own_code):
        patterns = list(_CONFIG_PATTERNS)
        if with_weights:
            patterns += _WEIGHT_PATTERNS
        files |= {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return sorted(files)


def is_pretrained_model(path: Path, keys: KeyPath, own_code: OwnCode) -> bool:
    """Return whether the path is the folder of a pretrained component, such as an LLM or an encoder."""
    if not path.is_dir():
        return False
    return setting_name(keys) in _FOLDER_KEYS or any(
        path / name in own_code.opened for name in _MARKS_OF_A_PRETRAINED_MODEL
    )


def walk(value: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield a recipe and every section, list and value in it, each with the keys that lead to it."""
    yield keys, value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from walk(item, (*keys, key))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from walk(item, (*keys, position))


def strings_in(recipe: Any) -> list[tuple[KeyPath, str]]:
    """Return each string value in a recipe, or in a part of one, with the keys that lead to it.

    The items of a `token_list` are left out, because they are tokens and never paths or class names.
    """
    return [(keys, value) for keys, value in walk(recipe) if isinstance(value, str) and "token_list" not in keys[:-1]]


def setting_name(keys: KeyPath) -> str:
    """Return a setting's name: the last of its keys that is not a list position."""
    names = [key for key in keys if isinstance(key, str)]
    return "".join(names[-1:])


def is_read_by_funasr(keys: KeyPath) -> bool:
    """Return whether this is one of the settings in which FunASR accepts a path, judging by its name alone."""
    return setting_name(keys) in (*_FILE_KEYS, *_FOLDER_KEYS)


def _absolute(path: Path) -> Path:
    """Return the absolute path with links resolved, except for a file's own name.

    In a hub's cache a file is a link to a blob, whose name is only a hash.
    """
    if path.is_dir():
        return path.resolve()
    return path.parent.resolve() / path.name


def _is_needed_by_funasr(keys: KeyPath, path: Path) -> bool:
    """Return whether FunASR's own classes read this path, because the setting takes its kind: a file or a folder.

    A folder with a bare name counts only for `init_param_path`. In `encoder`, such a value is a class name.
    """
    name = setting_name(keys)
    if not path.is_dir():
        return name in _FILE_KEYS
    is_a_class_name = name != "init_param_path" and len(path.parts) == 1  # as `encoder` usually is
    return name in _FOLDER_KEYS and not is_a_class_name


def _is_needed_by_own_code(keys: KeyPath, path: Path, own_code: OwnCode) -> bool:
    """Return whether the user's code needs the file or the folder that this setting holds.

    A file is needed if the code opened it, or if its path is absolute and one of the code's classes names the setting.
    The latter finds files that are opened only in decoding, or by a library outside Python. A folder is needed if a
    class names the setting and the code opened a file in the folder. Names in `dataset_conf` do not count.
    """
    is_named = setting_name(keys) in own_code.setting_names and keys[0] != "dataset_conf"
    if path.is_dir():
        return is_named and bool(own_code.opened_in(path.resolve()))
    return own_code.has_opened(path) or (is_named and path.is_absolute())
