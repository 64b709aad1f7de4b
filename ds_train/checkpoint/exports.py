"""Recognises the folders that no command may write into: exports, which users publish, and model hubs' caches."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ds_train.checkpoint.folder import NEWEST, RECIPE, has_ledger
from ds_train.utils.errors import UserError
from ds_train.utils.text import head, read_text

GRAPH = "model.onnx"
MODEL_CARD = "README.md"
RUNTIME_KEY = "runtime"  # in the config.yaml of an export that torch does not run

_WEIGHT_FILES = (NEWEST, "model.safetensors", GRAPH, "model.bin")
_IN_THE_MODEL_CARD = "A model trained with ds-train"

_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "MODELSCOPE_CACHE", "MS_CACHE_HOME")
_NAMES_IN_A_CACHE = ("models", "datasets", "hub", "ast_indexer", "CACHEDIR.TAG", "version.txt")
_MODELSCOPE_MARKER_FILES = (".msc", ".mdl")  # older ModelScope versions leave these in each downloaded model


def require_writable_place(path: Path, advice: str) -> None:
    """Raise a `UserError` that ends with `advice` if `path` is, or lies within, an export or a hub's cache."""
    place = protected_place(path)
    if place:
        raise UserError(f"cannot write to {path}: ds-train never writes into {place}. {advice}")


def protected_place(path: Path) -> str | None:
    """Describe the export or the hub's cache that contains `path`, or return None. `path` need not exist."""
    # Writing may replace a link, or follow it.
    targets = [_resolved(path)]
    if path.is_symlink() and not path.is_dir():
        targets.append(_resolved(path.parent))
    for target in targets:
        folders = [target, *target.parents]
        for folder in folders:
            with suppress(OSError):  # no permission to read the folder
                if _is_in_hub_cache(folder):
                    return f"a hub's cache ({folder})"
        for folder in folders:
            with suppress(OSError):
                if has_ledger(folder):
                    break
                if _is_export(folder):
                    return f"an export ({folder})"
    return None


def _is_export(folder: Path) -> bool:
    """Return whether `ds-train export` wrote this folder.

    An export is recognised by its README or, since users may rewrite that, by its config.yaml.
    """
    if not any((folder / name).is_file() for name in _WEIGHT_FILES):
        return False
    with suppress(UserError):
        if _IN_THE_MODEL_CARD in head(folder / MODEL_CARD):
            return True
    recipe = recipe_in(folder)
    if is_for_a_runtime(folder):
        return True
    if (folder / "configuration.json").is_file():  # FunASR's format, in which an output folder has absolute paths
        return recipe.get("init_param") == NEWEST or recipe.get("model") == "WhisperWarp"
    return (folder / "config.json").is_file() and "task" in recipe and "init_param" not in recipe  # transformers'


def is_for_a_runtime(folder: Path) -> bool:
    """Return whether the folder is an export for another program than torch, such as faster-whisper."""
    recipe = recipe_in(folder)
    is_for_funasr_onnx = (folder / GRAPH).is_file() and "frontend_conf" in recipe
    return "model" not in recipe and (RUNTIME_KEY in recipe or is_for_funasr_onnx)


def recipe_in(folder: Path) -> dict[str, Any]:
    """Return a model folder's config.yaml as it is written, or an empty dict if it cannot be read."""
    with suppress(UserError, yaml.YAMLError):
        recipe = yaml.safe_load(read_text(folder / RECIPE))
        if isinstance(recipe, dict):
            return recipe
    return {}


def _is_in_hub_cache(folder: Path) -> bool:
    """Return whether the folder is a Hugging Face or ModelScope cache, or one of the models in it.

    An environment variable may name a cache that also holds the user's own work, such as /data. Then only the models in
    it count.
    """
    if "--" in folder.name and (folder / "snapshots").is_dir():  # both hubs, in any cache
        return True
    if folder in _default_caches():
        return True
    named_caches = [_resolved(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    if folder in named_caches:
        names = [entry.name for entry in folder.glob("[!.]*")]
        return all("--" in name or name in _NAMES_IN_A_CACHE for name in names)
    is_below_one = any(folder.is_relative_to(cache) for cache in named_caches)
    return is_below_one and any((folder / name).is_file() for name in _MODELSCOPE_MARKER_FILES)


def _default_caches() -> list[Path]:
    """Return the default cache folders of Hugging Face and ModelScope."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return [_resolved(f"{home}/hub"), _resolved("~/.cache/modelscope")]


def _resolved(path: str | Path) -> Path:
    """Return the absolute path, with `~` expanded and links resolved."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (unlike Path's, these never raise)
