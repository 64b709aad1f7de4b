"""The model contract: `model(**batch)` returns `(loss, stats, weight)`."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ds_train.utils.errors import UserError


@dataclass(frozen=True)
class ModelOutput:
    """What a model returned for one batch, checked and made uniform. The engine hands it to the loop."""

    loss: torch.Tensor  # the batch's mean loss
    stats: dict[str, torch.Tensor]  # scalars to report, on the loss's device; always has "loss"
    weight: torch.Tensor  # what the loss is a mean over: utterances or tokens

    @classmethod
    def parse(cls, returned: object) -> "ModelOutput":
        """Return a model's `(loss, stats, weight)` as a `ModelOutput`, or raise a UserError if it has another form.

        Stats that are not single numbers are dropped.
        """
        if not (isinstance(returned, tuple | list) and len(returned) == 3):
            raise UserError(f"the model returned a {type(returned).__name__}; it must return (loss, stats, weight)")
        loss, stats, weight = returned
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            raise UserError("the model's loss must be a tensor with one element")
        if not _is_scalar(weight) or not isinstance(stats, Mapping | None):
            raise UserError("the model's stats must be a dict, and its weight one number")

        values = dict(stats or {})
        values["loss"] = loss
        scalars = {}
        for name, value in values.items():
            if _is_scalar(value):
                scalars[str(name)] = _scalar(value, loss.device)
        return cls(loss=loss.reshape(()).float(), stats=scalars, weight=_scalar(weight, loss.device))


def map_tensors(value: Any, function: Any) -> Any:
    """Return a copy of a nest of dicts, lists, tuples and dataclasses, with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):  # a subclass may not be built from one iterable
        return type(value)(map_tensors(item, function) for item in value)
    if isinstance(value, PackedSequence):  # torch wants its batch sizes on the host
        data, *indices = map_tensors([value.data, value.sorted_indices, value.unsorted_indices], function)
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map_tensors(list(value), function))
    if is_dataclass(value) and not isinstance(value, type):
        return _map_fields(value, function)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return all the tensors in a nest of dicts, lists, tuples and dataclasses."""
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def _map_fields(instance: Any, function: Any) -> Any:
    """Return a copy of a dataclass with `function` applied to its tensors.

    The constructor is not called again, because it may take other arguments or do work.
    """
    mapped = copy.copy(instance)
    for field in fields(instance):
        if hasattr(instance, field.name):
            object.__setattr__(mapped, field.name, map_tensors(getattr(instance, field.name), function))
    return mapped


def _is_scalar(value: object) -> bool:
    """Return whether a value is a real number, or a tensor of any shape with exactly one element."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, Real)


def _scalar(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    """Return a number as a float64 tensor on the device, without dimensions or a gradient."""
    if isinstance(value, torch.Tensor):
        # A copy to the host must block, or the value could be read before it has arrived.
        non_blocking = device.type != "cpu"
        return value.detach().reshape(()).to(device, torch.float64, non_blocking=non_blocking)
    return torch.full((), float(value), dtype=torch.float64, device=device)
