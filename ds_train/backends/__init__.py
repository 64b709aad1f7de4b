"""The kinds of model that a recipe can name. Each is a package here with one `Backend`.

A back end is imported only when it is chosen, because its library is optional, and takes seconds to load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_train.backends import names
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe
from ds_train.utils.log import announce_import

if TYPE_CHECKING:
    from ds_train.backends.base import Backend  # it imports DeepSpeed


def for_recipe(recipe: Recipe) -> Backend:
    """For `train` and `check`."""
    if names.names_whisper(recipe):
        return _whisper()
    return _funasr()


def for_model(name: str, hub: str | None = None) -> Backend:
    """Return the back end of the model that `evaluate` or `transcribe` is given: a folder, or a name on a hub."""
    return for_recipe({"model": name, "hub": hub})


def for_output_folder(folder: RunFolder) -> Backend | None:
    """For `export`. A run of `ds_train.train` has no back end: its folder holds only weights."""
    if "configuration.json" in folder.ledger.assets:
        return _funasr()
    if "config.json" in folder.ledger.assets:
        return _whisper()
    return None


def _funasr() -> Backend:
    announce_import("funasr", "FunASR")
    from ds_train.backends.funasr.backend import FunasrBackend

    return FunasrBackend()


def _whisper() -> Backend:
    announce_import("transformers.models.whisper", "Whisper's code")
    from ds_train.backends.huggingface.backend import WhisperBackend

    return WhisperBackend()
