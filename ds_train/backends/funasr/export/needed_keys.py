"""Decides which keys go into an export's config.yaml: those that ds_train, FunASR or the user's code reads.

FunASR's classes accept any key and ignore unknown ones, so the keys that they read are found in their source.
"""

import fnmatch
import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from funasr.register import tables

from ds_train.backends.funasr import registry
from ds_train.backends.funasr.loading import needed_files
from ds_train.backends.funasr.loading.own_code import OwnCode
from ds_train.backends.funasr.tokenizer.word_breaks import ADDED_WORDS
from ds_train.config.recipe import Recipe
from ds_train.config.settings import DataSettings, Settings, TrainSettings

# What `AutoModel` reads for itself, and `hub`, from which `evaluate --against` takes its default.
_TOP_LEVEL_KEYS = "model model_conf tokenizer tokenizer_conf token_lists seg_dicts frontend frontend_conf hub".split()
# FunASR reads these too, but they would make it decode differently from validation.
_NEVER_AT_TOP_LEVEL = ("fp16", "bf16", "batch_size", "fs", "data_type", "text_norm")
# Any other section is pruned only if a registered class goes with it, as `encoder` does with `encoder_conf`.
_SECTIONS_WITHOUT_A_CLASS = ("train_conf", "dataset_conf", "llm_conf", "audio_encoder_conf")
_OUR_KEYS = {
    "": {*Settings.model_fields, *_TOP_LEVEL_KEYS},
    "train_conf": {*TrainSettings.model_fields, "disable_gpu_cache"},
    "dataset_conf": {*DataSettings.model_fields, "dataloader"},
    "tokenizer_conf": {ADDED_WORDS},
}
_OPTIONS = r"\b\w*(?:args|conf|config|cfg)"
_KEY = r"""\s*["'](\w+)(?=["'])"""
_LOOK_UPS = [
    re.compile(rf"{_OPTIONS}(?:\.get\(|\.pop\(|\[){_KEY}"),  # kwargs.get("beam_size")
    re.compile(rf"""_conf["'](?:, \{{\}})?[\])](?:\.get\(|\[){_KEY}"""),  # kwargs["dataset_conf"].get("do_think")
    re.compile(rf"{_KEY}. (?:not )?in {_OPTIONS}\b"),  # "ctc_tokenizer" in kwargs
    re.compile(r"\b(?:args|cfg)\.(\w+)\b(?!\()"),  # cfg.modalities
]
_GIVEN_BY_THE_CALLER = {"path", "key"}  # arguments of datasets and of `inference`, which no recipe sets
_USUAL_CLASSES = {"dataset": "AudioDataset", "index_ds": "IndexDSJsonl", "batch_sampler": "BatchSampler"}


def only_needed(recipe: Recipe, own_code: OwnCode) -> Recipe:
    """Return the recipe without the keys that nothing reads, at the top level and in `*_conf` sections.

    A section whose readers are not all known is kept whole. Top-level keys that would make FunASR decode differently
    from validation, such as `fp16`, are dropped too.
    """
    read = own_code.mentioned_names.union(*map(_keys_read_by, _classes_named_in([recipe, _USUAL_CLASSES])))
    # The user's code may open a file from a setting whose name it never spells out.
    read |= {
        str(key)
        for keys, _ in needed_files.needed_paths(recipe, own_code)
        if not needed_files.is_read_by_funasr(keys)
        for key in keys
    }
    kept = _pruned(recipe, "", read, own_code)
    never = set(_NEVER_AT_TOP_LEVEL) - (own_code.mentioned_names - {"fp16", "bf16"})
    return {key: value for key, value in kept.items() if key not in never}


def _pruned(values: Any, section: str, read: set[str], own_code: OwnCode) -> Any:
    """Return a section of the recipe without the keys that nothing reads, recursively.

    `read` holds the keys that the recipe's classes may read.
    """
    if isinstance(values, list):  # a conf for each tokenizer
        return [_pruned(item, section, read, own_code) for item in values]
    if not isinstance(values, dict):
        return values
    # FunASR's classes are never given `train_conf` by itself.
    allowed = _OUR_KEYS.get(section, set()) | (own_code.mentioned_names if section == "train_conf" else read)
    kept = {}
    for key, value in values.items():
        if key not in allowed or _is_switched_off(str(key), values):
            continue
        if _can_prune(str(key), values, own_code):
            value = _pruned(value, key, read, own_code)
        kept[key] = value
    return kept


def _is_switched_off(key: str, siblings: Mapping[str, Any]) -> bool:
    """Return whether the key holds the options of an optional component that the recipe does not use."""
    component, _, suffix = key.rpartition("_")
    is_optional = component in ("specaug", "normalize") or component.startswith("preprocessor_")
    return suffix == "conf" and is_optional and not siblings.get(component)


def _can_prune(key: str, siblings: Mapping[str, Any], own_code: OwnCode) -> bool:
    """Return whether the key is a `*_conf` section that is safe to prune.

    It is safe if all its readers are known, and their source shows which keys they read.
    """
    component, _, suffix = key.rpartition("_")
    if suffix != "conf":
        return False
    classes = _classes_named_in(siblings.get(component))
    if not classes and key not in _SECTIONS_WITHOUT_A_CLASS:
        return False
    own_classes = [each for each in classes if not registry.is_stock(each)]
    if not all(_source_file(each) in own_code.files.values() for each in own_classes):
        return False  # an installed package has registered it
    is_for_own_code = own_classes or (not classes and key != "train_conf" and key in own_code.mentioned_names)
    return not (is_for_own_code and own_code.passes_options_on)


def _classes_named_in(value: Any) -> list[Any]:
    """Return the registered classes that any string in a recipe value names. A string may list several, with commas."""
    names = [name for _, text in needed_files.strings_in(value) for name in text.split(",")]
    class_tables = [getattr(tables, name) for name in fnmatch.filter(dir(tables), "*_classes")]
    return [table[name] for table in class_tables for name in names if name in table]


def _source_file(registered: Any) -> Path | None:
    """Return the file that defines a class or a function, or None if that is unknown."""
    with suppress(TypeError, OSError):
        return Path(inspect.getfile(registered))
    return None


def _keys_read_by(registered: Any) -> set[str]:
    """Return the recipe keys that a class or a function, or any of its base classes, may read."""
    keys: set[str] = set()
    for ancestor in getattr(registered, "__mro__", [registered]):
        keys |= _arguments_of(ancestor)
        module = sys.modules.get(ancestor.__module__)
        if module and module.__name__.partition(".")[0] not in ("torch", "builtins", "abc", "typing"):
            keys |= _keys_read_in(module)
    return keys - _GIVEN_BY_THE_CALLER


@cache
def _keys_read_in(module: ModuleType) -> set[str]:
    """Return one set: the recipe keys that a module's code looks up, and the argument names of its FunASR classes."""
    keys = set()
    with suppress(TypeError, OSError):  # it has no source
        source = inspect.getsource(module)
        keys = {key for look_up in _LOOK_UPS for key in look_up.findall(source)}
    for member in vars(module).values():
        if inspect.isclass(member) and registry.is_stock(member):
            keys |= _arguments_of(member)
    return keys


def _arguments_of(registered: Any) -> set[str]:
    """Return the argument names of a function, or of a class's constructor and `inference`.

    `inference` counts because FunASR passes it the whole recipe too.
    """
    functions = [registered]
    if inspect.isclass(registered):
        functions = [vars(registered).get(name) for name in ("__init__", "inference")]
    names: set[str] = set()
    for function in functions:
        with suppress(TypeError, ValueError):
            names.update(inspect.signature(function).parameters)
    return names
