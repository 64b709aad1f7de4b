"""Says so when a model cannot train here, or cannot on the batches of the recipe's dataset."""

import importlib.util
import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from ds_train.backends.funasr import registry
from ds_train.backends.funasr.families import family_of
from ds_train.config.recipe import Recipe
from ds_train.model.passes import Pass
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.patching import Patches

# How a forward, or a dataset, fails on an input that was meant for another.
ERRORS_OF_A_MISFIT = (TypeError, AttributeError, LookupError, AssertionError)

_DEFAULT_DATASET = "AudioDataset"
_SENSEVOICE_TAG_COUNT = 4


def require_trainable(recipe: Recipe) -> None:
    """Before anything is built, since such a model's recipe has no data settings to build with."""
    if not registry.is_registered("model", recipe["model"]):
        return  # building it gives the error for that
    model_class = registry.look_up("model", recipe["model"])
    if not inspect.isclass(model_class) or not _has_stock_forward(model_class):
        return
    family = family_of(model_class)
    if family.loss_package and _lacks_package(family.loss_package, model_class):
        raise UserError(f"{recipe['model']} needs the package {family.loss_package} for its loss. Install it.")
    if not family.cannot_train:
        return

    advice = "Subclass it with a forward that returns (loss, stats, weight)"
    if family.trains_on_own_dataset:
        if _has_own_dataset(recipe):
            return
        advice = "Write a dataset class that does"
    raise UserError(
        f"{recipe['model']} cannot be trained here: {family.cannot_train}.\n"
        f"  {advice}, and load that with ++trust_remote_code=true ++remote_code=<file>."
    )


def dataset_advice(model: nn.Module) -> str:
    family = family_of(type(model))
    name = type(model).__name__
    if not family.dataset or not any(map(registry.is_stock, type(model).__mro__)):
        return f"Set `dataset` to a class whose batches are the arguments of {name}.forward."
    if family.dataset_settings:
        return f"{name} needs dataset={family.dataset}, with {family.dataset_settings}."
    return f"{name} needs dataset={family.dataset}."


def explaining_misfits(recipe: Recipe) -> Pass:
    """The keys are looked at only once the forward has failed, because a user's subclass may do without some."""
    dataset = recipe.get("dataset", _DEFAULT_DATASET)

    def apply(model: nn.Module, patches: Patches) -> None:
        patches.wrap(model, "forward", partial(_forward_or_explain, model, dataset))

    return Pass("batches that do not fit", apply)


def _forward_or_explain(
    model: nn.Module, dataset: str, forward: Callable[..., Any], /, *args: Any, **batch: Any
) -> Any:
    try:
        return forward(*args, **batch)
    except ERRORS_OF_A_MISFIT as error:
        misfit = _find_misfit(model, batch, error)
        if args or not misfit:
            raise
        raise UserError(
            f"the batches of dataset={dataset} do not fit {type(model).__name__}: {misfit}.\n  {dataset_advice(model)}"
        ) from error


def _find_misfit(model: nn.Module, batch: Mapping[str, Any], error: Exception) -> str:
    """Empty if the batch does not explain the error."""
    forward = type(model).forward
    try:
        inspect.signature(forward).bind(model, **batch)
    except TypeError as mismatch:
        return f"they have {', '.join(batch)}, and its forward says: {mismatch}"

    family = family_of(type(model))
    missing = [key for key in family.batch_keys if batch.get(key) is None]
    if missing:
        return f"they lack {', '.join(missing)}"
    if family.has_tags and not _starts_with_tags(model, batch):
        return "their targets do not start with the tags for language, emotion, event and text norm"
    if isinstance(error, KeyError) and traceback.extract_tb(error.__traceback__)[-1].name == "forward":
        return f"they have {', '.join(batch)}, and its forward fails with {one_line(error)}"
    return ""


def _starts_with_tags(model: Any, batch: Mapping[str, Any]) -> bool:
    if "text" not in batch or batch["text"].shape[1] < _SENSEVOICE_TAG_COUNT:
        return False
    last_tags = batch["text"][:, _SENSEVOICE_TAG_COUNT - 1].tolist()
    return all(tag in model.textnorm_int_dict for tag in last_tags)


def _has_stock_forward(model_class: Any) -> bool:
    forward = getattr(model_class, "forward", nn.Module.forward)
    return forward is nn.Module.forward or registry.is_stock(forward)


def _lacks_package(name: str, model_class: type) -> bool:
    """A user's subclass may compute the loss in another way."""
    return registry.is_stock(model_class) and importlib.util.find_spec(name) is None


def _has_own_dataset(recipe: Recipe) -> bool:
    name = recipe.get("dataset", _DEFAULT_DATASET)
    return registry.is_registered("dataset", name) and not registry.is_stock(registry.look_up("dataset", name))
