"""A hook's state in a form that a checkpoint can hold, which is one that loads without running any code."""

import io
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from ds_train.log import warn_once

_PLAIN_TYPES = (type(None), bool, int, float, complex, str)
# These mark what torch's safe loader would refuse: {marker: its bytes}.
_ARRAY = "ds_train.ndarray"
_BYTES = "ds_train.bytes"


def encode(value: Any, where: str) -> Any:
    """A copy that shares nothing with the value. Raises TypeError, naming the place, for what cannot be stored."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True).as_subclass(torch.Tensor)
    if isinstance(value, np.generic):
        return encode(value.item(), where)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _encode_array(value)
    if isinstance(value, bytes):
        return {_BYTES: _as_tensor(value)}
    if isinstance(value, Mapping):
        return {encode(key, where): encode(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | deque):
        return [encode(item, where) for item in value]
    if isinstance(value, tuple):
        return tuple(encode(item, where) for item in value)
    if isinstance(value, set | frozenset):
        return {encode(item, where) for item in value}
    return _as_json(value, where)


def decode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(decode, value))
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return np.load(io.BytesIO(value[_ARRAY].numpy().tobytes()), allow_pickle=False)
    if _BYTES in value:
        return value[_BYTES].numpy().tobytes()
    return {key: decode(item) for key, item in value.items()}


def own_copy(value: Any) -> Any:
    """A checkpoint's tensors are views of its file, which will be pruned."""
    return decode(encode(value, where=""))


def _encode_array(array: np.ndarray) -> dict[str, torch.Tensor]:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {_ARRAY: _as_tensor(file.getvalue())}


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _as_json(value: Any, where: str) -> Any:
    """For what JSON has a usual spelling of, such as a path, a date or a dataclass."""
    kind = type(value).__name__
    try:
        plain = to_jsonable_python(value)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{where} holds a {kind}, which a checkpoint cannot store") from error
    warn_once(f"{where} holds a {kind}, which comes back from a checkpoint as a {type(plain).__name__}")
    return plain
