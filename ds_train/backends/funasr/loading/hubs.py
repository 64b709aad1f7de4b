"""Fetches a FunASR model from ModelScope or Hugging Face, or finds it in their caches when they cannot be reached."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from funasr.download.download_model_from_hub import get_or_download_model_dir, get_or_download_model_dir_hf
from funasr.download.name_maps_from_hub import name_maps_hf, name_maps_ms

from ds_train.utils.errors import UserError, one_line, unknown_name_error
from ds_train.utils.log import announce, log, quietly

_MODELSCOPE = ("ms", "modelscope")
_HUGGING_FACE = ("hf", "huggingface")


def fetch(recipe: Mapping[str, Any]) -> Path:
    """Download the recipe's `model` from its `hub`, and return the folder. `model_revision` applies only to ModelScope.

    If the download fails, use the cached copy, or raise a UserError if there is none. FunASR's `download_model` is
    avoided, because it also runs any code that the model's own config.yaml trusts.
    """
    name = recipe["model"]
    if "/" not in name and name not in name_maps_ms and name not in name_maps_hf:
        raise UserError(f"model folder not found: {name}. For a model on a hub, give its full name, as in OWNER/NAME.")
    return _fetch_once(name, recipe.get("hub") or "ms", recipe.get("model_revision", "master"))


@cache  # choosing the back end may have fetched the model already
def _fetch_once(name: str, hub: str, revision: str | None) -> Path:
    """Download a model, or find it in the hub's cache, and return its folder."""
    download, look_in_cache = _ways_to_fetch(name, hub, revision)
    announce(f"fetching {name}")
    try:
        with quietly():
            return Path(download())
    except Exception as error:  # a wrong name, or a network, hub or disk failure
        try:
            folder = Path(look_in_cache())
        except Exception:
            raise UserError(
                f"model={name} is not a model class or a folder, and it cannot be downloaded and is not in the "
                f"hub's cache: {one_line(error)}"
            ) from error
        log.info(f"{name} cannot be fetched ({type(error).__name__}), so the cached copy in {folder} is used")
        return folder


def _ways_to_fetch(name: str, hub: str, revision: str | None) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Return two functions that give the model's folder: one downloads it, and one looks only in the cache."""
    if hub in _MODELSCOPE:
        from modelscope.hub.snapshot_download import snapshot_download as from_modelscope

        repository = name_maps_ms.get(name, name)
        return (
            partial(get_or_download_model_dir, repository, revision, is_training=True, check_latest=False),
            partial(from_modelscope, repository, revision=revision, local_files_only=True),
        )
    if hub in _HUGGING_FACE:
        from huggingface_hub import snapshot_download

        # As in FunASR, `model_revision` applies only to ModelScope.
        repository = name_maps_hf.get(name, name)
        return (
            partial(get_or_download_model_dir_hf, repository),
            partial(snapshot_download, repository, local_files_only=True),
        )
    raise unknown_name_error("hub", hub, [*_MODELSCOPE, *_HUGGING_FACE])
