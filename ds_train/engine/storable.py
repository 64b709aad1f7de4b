"""An optimizer's state in a form that `weights_only=True` can load, and back."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_KIND = "ds_train.kind"  # marks a dict that stands for another type
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


@dataclass(frozen=True)
class Lost:
    """Stands for a value that could not be saved."""

    type_name: str


def to_storable(value: Any) -> Any:
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, dict) and all(type(key) in (*_PLAIN, tuple) for key in value):
        return {key: to_storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_storable, value))
    if type(value) is set:
        return {_KIND: "set", "items": to_storable(list(value))}
    if type(value) is deque:
        return {_KIND: "deque", "items": to_storable(list(value)), "maxlen": value.maxlen}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return {_KIND: "numpy", "values": torch.from_numpy(np.array(value)), "is_scalar": np.isscalar(value)}
    return {_KIND: "lost", "type_name": type(value).__name__}


def from_storable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(from_storable, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind == "set":
        return set(from_storable(value["items"]))
    if kind == "deque":
        return deque(from_storable(value["items"]), value["maxlen"])
    if kind == "numpy" and value["is_scalar"]:
        return value["values"].numpy()[()]
    if kind == "numpy":
        return value["values"].numpy().copy()
    if kind == "lost":
        return Lost(value["type_name"])
    return {key: from_storable(item) for key, item in value.items()}


def leaves(value: Any) -> Iterator[Any]:
    """All that a nest of containers holds."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | deque):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A new nest of containers, with `function` applied to all that it holds."""
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(item, function) for item in value)
    if type(value) is deque:
        return deque((map_leaves(item, function) for item in value), value.maxlen)
    return function(value)
