"""The kinds of model that a recipe can name. Each is a package here with one `Backend`.

A back end is imported only when it is chosen, because its library is optional, and takes seconds to load.
"""

from pathlib import Path

from ds_train.backends.base import Backend
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe


def for_recipe(recipe: Recipe) -> Backend:
    """For `train` and `check`. Every recipe is FunASR's."""
    return _funasr()


def for_model_folder(folder: Path) -> Backend:
    """For `evaluate`. Every model folder is FunASR's."""
    return _funasr()


def for_output_folder(folder: RunFolder) -> Backend | None:
    """For `export`. A run of `ds_train.train` has no back end: its folder holds only weights."""
    if "configuration.json" in folder.ledger.assets:
        return _funasr()
    return None


def _funasr() -> Backend:
    from ds_train.backends.funasr.backend import FunasrBackend

    return FunasrBackend()
