"""Clear errors for a model that cannot be trained, or that does not accept the batches of the recipe's dataset."""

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

# What a model or a dataset raises on input that was meant for another class.
MISMATCH_ERRORS = (TypeError, AttributeError, LookupError, AssertionError)

_DEFAULT_DATASET = "AudioDataset"
_SENSEVOICE_TAG_COUNT = 4


def require_trainable(recipe: Recipe) -> None:
    """Raise a UserError if the recipe's model class cannot be trained, or its loss needs a missing package.

    An unregistered name passes, and so does a class with a user's own forward. Call it before building the model,
    because the recipe of an untrainable model has no data settings to build with.
    """
    if not registry.is_registered("model", recipe["model"]):
        return  # building the model reports the unknown name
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
    """Return a sentence for error messages that says which `dataset` class this model needs."""
    family = family_of(type(model))
    name = type(model).__name__
    if not family.dataset or not any(map(registry.is_stock, type(model).__mro__)):
        return f"Set `dataset` to a class whose batches are the arguments of {name}.forward."
    if family.dataset_settings:
        return f"{name} needs dataset={family.dataset}, with {family.dataset_settings}."
    return f"{name} needs dataset={family.dataset}."


def batch_mismatch_pass(recipe: Recipe) -> Pass:
    """Return a `Pass` that patches the model's forward to raise a clear UserError on the wrong kind of batch.

    The batch is inspected only after the forward has failed, because a user's subclass may not need every key.
    """
    dataset = recipe.get("dataset", _DEFAULT_DATASET)

    def apply(model: nn.Module, patches: Patches) -> None:
        patches.wrap(model, "forward", partial(_forward_or_explain, model, dataset))

    return Pass("batches that do not fit", apply)


def _forward_or_explain(
    model: nn.Module, dataset: str, forward: Callable[..., Any], /, *args: Any, **batch: Any
) -> Any:
    """Run the forward. If it fails because the batch does not fit the model, raise a UserError that says why."""
    try:
        return forward(*args, **batch)
    except MISMATCH_ERRORS as error:
        mismatch = _describe_mismatch(model, batch, error)
        if args or not mismatch:
            raise
        raise UserError(
            f"the batches of dataset={dataset} do not fit {type(model).__name__}: {mismatch}.\n"
            f"  {dataset_advice(model)}"
        ) from error


def _describe_mismatch(model: nn.Module, batch: Mapping[str, Any], error: Exception) -> str:
    """Describe how the batch does not fit the model's forward. Return "" if the batch does not explain the error."""
    forward = type(model).forward
    try:
        inspect.signature(forward).bind(model, **batch)
    except TypeError as bind_error:
        return f"they have {', '.join(batch)}, and its forward says: {bind_error}"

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
    """Return whether every target in the batch starts with SenseVoice's four tags, judging by the fourth token."""
    if "text" not in batch or batch["text"].shape[1] < _SENSEVOICE_TAG_COUNT:
        return False
    last_tags = batch["text"][:, _SENSEVOICE_TAG_COUNT - 1].tolist()
    return all(tag in model.textnorm_int_dict for tag in last_tags)


def _has_stock_forward(model_class: Any) -> bool:
    """Return whether the class has FunASR's own forward or none at all, and not one that a user wrote."""
    forward = getattr(model_class, "forward", nn.Module.forward)
    return forward is nn.Module.forward or registry.is_stock(forward)


def _lacks_package(name: str, model_class: type) -> bool:
    """Return whether the model is FunASR's own and the named package is not installed.

    A user's subclass may compute the loss in another way.
    """
    return registry.is_stock(model_class) and importlib.util.find_spec(name) is None


def _has_own_dataset(recipe: Recipe) -> bool:
    """Return whether the recipe's `dataset` is a class that a user registered."""
    name = recipe.get("dataset", _DEFAULT_DATASET)
    return registry.is_registered("dataset", name) and not registry.is_stock(registry.look_up("dataset", name))
