"""Fetches a FunASR model from ModelScope or Hugging Face, or finds it in their caches when they cannot be reached."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from funasr.download.download_model_from_hub import get_or_download_model_dir, get_or_download_model_dir_hf
from funasr.download.name_maps_from_hub import name_maps_hf, name_maps_ms

from ds_train.utils.errors import UserError, one_line, unknown_name
from ds_train.utils.log import announce, log, quietly

_MODELSCOPE = ("ms", "modelscope")
_HUGGING_FACE = ("hf", "huggingface")


def fetch(recipe: Mapping[str, Any]) -> Path:
    """Return the cache's folder for the recipe's `model`, `hub` and `model_revision`.

    FunASR's `download_model` is not used, because it also runs any code that the model's own config.yaml trusts.
    """
    name = recipe["model"]
    download, look_in_cache = _ways_to_fetch(name, recipe.get("hub") or "ms", recipe.get("model_revision", "master"))
    announce(f"fetching {name}")
    try:
        with quietly():
            return Path(download())
    except Exception as error:  # of the name, the network, the hub or the disk
        try:
            folder = Path(look_in_cache())
        except Exception:
            raise UserError(
                f"model={name} is not a model class or a folder, and it is neither to be had from the hub nor in the "
                f"hub's cache: {one_line(error)}"
            ) from error
        log.info(f"{name} cannot be fetched ({type(error).__name__}), so the cached copy in {folder} is used")
        return folder


def _ways_to_fetch(name: str, hub: str, revision: str | None) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Return one function that asks the hub, and one that looks only in its cache."""
    if hub in _MODELSCOPE:
        from modelscope.hub.snapshot_download import snapshot_download as from_modelscope

        repository = name_maps_ms.get(name, name)
        return (
            partial(get_or_download_model_dir, repository, revision, is_training=True, check_latest=False),
            partial(from_modelscope, repository, revision=revision, local_files_only=True),
        )
    if hub in _HUGGING_FACE:
        from huggingface_hub import snapshot_download

        # As in FunASR, `model_revision` is ModelScope's alone.
        repository = name_maps_hf.get(name, name)
        return (
            partial(get_or_download_model_dir_hf, repository),
            partial(snapshot_download, repository, local_files_only=True),
        )
    raise unknown_name("hub", hub, [*_MODELSCOPE, *_HUGGING_FACE])
