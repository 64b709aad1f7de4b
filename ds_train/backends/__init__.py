"""The back ends: one package for each library of models that a recipe can name, each with one `Backend`.

A back end is imported only when it is chosen, because its library is optional and takes seconds to load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_train.backends import names
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce_import

if TYPE_CHECKING:
    from ds_train.backends.base import Backend  # it imports DeepSpeed
    from ds_train.backends.funasr.backend import FunasrBackend


def for_recipe(recipe: Recipe) -> Backend:
    """Import and return the back end of the recipe's `model`. All ranks must call it."""
    model_type = _model_type(recipe)
    if model_type is None and names.names_no_hub(recipe):
        try:
            model_type = names.model_type_in(_funasr().find_recipes_model(recipe))
        except UserError:  # ModelScope lacks it
            model_type = _model_type(recipe | {"hub": "hf"})
            if model_type is None:
                raise
    return _transformers(model_type, recipe["model"]) if model_type else _funasr()


def for_model(name: str, hub: str | None = None) -> Backend:
    """Return the back end of the model that `evaluate` or `transcribe` is given: a folder, or a name on a hub."""
    return for_recipe({"model": name, "hub": hub})


def for_output_folder(folder: RunFolder) -> Backend | None:
    """Import and return the back end that wrote an output folder, for `ds-train export`.

    Return None for a run of `ds_train.train`, whose folder holds only weights.
    """
    if "configuration.json" in folder.ledger.assets:
        return _funasr()
    if names.CONFIG not in folder.ledger.assets:
        return None
    model_type = names.model_type_in(folder.path)
    if model_type is None:
        folder.require_intact_assets()
    return _transformers(str(model_type), str(folder.path))


def _model_type(recipe: Recipe) -> str | None:
    """Return rank 0's answer to `names.model_type_of`. All ranks must call it."""
    from ds_train import distributed  # it imports torch

    with distributed.together():
        model_type = names.model_type_of(recipe) if distributed.is_master() else None
    return distributed.from_master(model_type)


def _funasr() -> FunasrBackend:
    """Import and return the FunASR back end."""
    announce_import("funasr", "FunASR")
    from ds_train.backends.funasr.backend import FunasrBackend

    return FunasrBackend()


def _transformers(model_type: str, name: str) -> Backend:
    """Import and return the back end for this `model_type` of transformers. `name` is the model's, for messages."""
    announce_import("transformers.modeling_utils", "transformers")
    from ds_train.backends.huggingface.choosing import backend_for

    return backend_for(model_type, name)
