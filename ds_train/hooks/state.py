"""A hook's state on its way into a checkpoint, and back."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from ds_train.checkpoint.storable import from_storable, map_leaves, to_storable
from ds_train.utils.log import warn_once


def encode(state: Any, hook_name: str) -> Any:
    """A copy that shares nothing with the state. Raises TypeError for what cannot be stored."""
    stored = to_storable(state, otherwise=partial(_as_json, hook_name))
    return map_leaves(stored, _own_copy)


def decode(stored: Any) -> Any:
    """A checkpoint's tensors are views of its file, which will be pruned, so they are copied."""
    return from_storable(map_leaves(stored, _own_copy))


def _own_copy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = leaf.detach().to("cpu", copy=True)
    if type(copy) is not torch.Tensor:
        return copy.as_subclass(torch.Tensor)  # a checkpoint with a subclass in it would not load
    return copy


def _as_json(hook_name: str, value: Any) -> Any:
    """For what JSON has a usual spelling of, such as a path, a date or a dataclass."""
    finding = f"{hook_name}.state_dict() holds a value of type {type(value).__name__}"
    if isinstance(value, Iterator):  # reading it would use it up
        raise TypeError(f"{finding}, which a checkpoint cannot store")
    try:
        plain = to_jsonable_python(value)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{finding}, which a checkpoint cannot store") from error
    warn_once(f"{finding}, which comes back from a checkpoint as a {type(plain).__name__}")
    return plain
