"""Chooses the back end for a `model_type` of transformers. Every module in kinds/ is found by itself."""

import importlib
import inspect
import pkgutil

from ds_train.backends.huggingface import kinds
from ds_train.backends.huggingface.backend import TransformersBackend
from ds_train.backends.huggingface.kind import Kind
from ds_train.backends.huggingface.whisper.backend import WhisperBackend
from ds_train.backends.names import WHISPER
from ds_train.utils.errors import UserError


def backend_for(model_type: str, name: str) -> TransformersBackend:
    """Return the back end for the `model_type` of the model called `name`, or raise a UserError if there is none."""
    if model_type == WHISPER:
        return WhisperBackend()
    known = kinds_by_model_type()
    if model_type not in known:
        raise UserError(
            f"{name} is a model of type {model_type}, which ds-train cannot train or run.\n"
            f"  It takes FunASR's models, and these types of transformers: {', '.join(sorted([WHISPER, *known]))}."
        )
    return TransformersBackend(known[model_type])


def kinds_by_model_type() -> dict[str, type[Kind]]:
    """Return the subclass of `Kind` for each model type, from the modules in kinds/."""
    found: dict[str, type[Kind]] = {}
    for listed in pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}."):
        for _, kind in inspect.getmembers(importlib.import_module(listed.name), inspect.isclass):
            if issubclass(kind, Kind):
                found |= dict.fromkeys(kind.model_types, kind)
    return found
