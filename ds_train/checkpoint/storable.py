"""Converts an optimizer's or a hook's state to types that `torch.load(weights_only=True)` accepts, and back."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_KIND = "ds_train.kind"  # marks a dict that stands for another type
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size)


@dataclass(frozen=True)
class Lost:
    """The placeholder for a value that could not be saved."""

    type_name: str


def _lost_marker(value: Any) -> Any:
    """Return the stored form of a value that cannot be saved, which holds only the name of its type."""
    return {_KIND: "lost", "type_name": type(value).__name__}


def to_storable(value: Any, otherwise: Callable[[Any], Any] = _lost_marker) -> Any:
    """Convert a nested value to tensors, plain values, dicts, lists and tuples.

    Sets, deques, numpy arrays and bytes become tagged dicts. For any other type, the result of `otherwise` is stored.
    """
    if isinstance(value, torch.Tensor) or type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        if all(type(key) in _PLAIN for key in value):
            return {key: to_storable(item, otherwise) for key, item in value.items()}
        return {_KIND: "dict", "items": to_storable(list(value.items()), otherwise)}
    if isinstance(value, list):
        return [to_storable(item, otherwise) for item in value]
    if isinstance(value, tuple):
        return tuple(to_storable(item, otherwise) for item in value)
    if isinstance(value, set):
        return {_KIND: "set", "items": to_storable(list(value), otherwise)}
    if isinstance(value, deque):
        return {_KIND: "deque", "items": to_storable(list(value), otherwise), "maxlen": value.maxlen}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return {_KIND: "numpy", "file": _as_tensor(file.getvalue()), "is_scalar": np.isscalar(value)}
    if isinstance(value, bytes):
        return {_KIND: "bytes", "values": _as_tensor(value)}
    return otherwise(value)


def from_storable(value: Any) -> Any:
    """Undo `to_storable`. A value that could not be saved comes back as a `Lost`."""
    if type(value) in (list, tuple):
        return type(value)(map(from_storable, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind == "dict":
        return dict(from_storable(value["items"]))
    if kind == "set":
        return set(from_storable(value["items"]))
    if kind == "deque":
        return deque(from_storable(value["items"]), value["maxlen"])
    if kind == "numpy":
        array = np.load(io.BytesIO(value["file"].numpy().tobytes()), allow_pickle=False)
        return array[()] if value["is_scalar"] else array
    if kind == "bytes":
        return value["values"].numpy().tobytes()
    if kind == "lost":
        return Lost(value["type_name"])
    return {key: from_storable(item) for key, item in value.items()}


def _as_tensor(data: bytes) -> torch.Tensor:
    """Return a copy of the bytes as a uint8 tensor."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def leaves(value: Any) -> Iterator[Any]:
    """Yield every value inside nested dicts, lists, tuples, sets and deques."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | deque):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of nested containers, with `function` applied to every value inside them.

    Unlike torch's `tree_map`, this also enters sets and any subclass of dict, which optimizers' states may hold.
    """
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(item, function) for item in value)
    if type(value) is deque:
        return deque((map_leaves(item, function) for item in value), value.maxlen)
    return function(value)
