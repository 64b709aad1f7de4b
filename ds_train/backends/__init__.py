"""The back ends: one package for each library of models that a recipe can name, each with one `Backend`.

A back end is imported only when it is chosen, because its library is optional and takes seconds to load.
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
    """Import and return the back end of the recipe's `model`, for `ds-train train` and `ds-train check`."""
    if names.names_whisper(recipe):
        return _whisper()
    return _funasr()


def for_model(name: str, hub: str | None = None) -> Backend:
    """Return the back end of the model that `evaluate` or `transcribe` is given: a folder, or a name on a hub."""
    return for_recipe({"model": name, "hub": hub})


def for_output_folder(folder: RunFolder) -> Backend | None:
    """Import and return the back end that wrote an output folder, for `ds-train export`.

    Return None for a run of `ds_train.train`, whose folder holds only weights.
    """
    if "configuration.json" in folder.ledger.assets:
        return _funasr()
    if "config.json" in folder.ledger.assets:
        return _whisper()
    return None


def _funasr() -> Backend:
    """Import and return the FunASR back end."""
    announce_import("funasr", "FunASR")
    from ds_train.backends.funasr.backend import FunasrBackend

    return FunasrBackend()


def _whisper() -> Backend:
    """Import and return the Whisper back end."""
    announce_import("transformers.models.whisper", "Whisper's code")
    from ds_train.backends.huggingface.backend import WhisperBackend

    return WhisperBackend()
