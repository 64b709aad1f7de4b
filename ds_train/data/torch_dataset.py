"""Adapts the PyTorch datasets that a caller passes to `ds_train.train`."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ds_train import distributed
from ds_train.data.dataset import Filter, Location, evenly_spaced, require_keyword_arguments
from ds_train.data.seeds import fingerprint_of, random_state_kept, seed_host
from ds_train.utils.errors import UserError

_SAMPLED = 32
_SAMPLED_IN_MEMORY = 5000


class TorchDataset:
    """Any map-style PyTorch dataset as a `Dataset`. Without a `lengths` attribute, its items have length zero."""

    def __init__(self, name: str, dataset: Any, collate: Callable[[list[Any]], Mapping[str, Any]]) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(f"the {name} dataset needs __len__ and __getitem__, so that its batches can be planned")
        lengths = np.array(getattr(dataset, "lengths", np.zeros(len(dataset))), dtype=np.int32)
        if lengths.shape != (len(dataset),):
            raise UserError(f"the {name} dataset has {len(dataset)} items, and {lengths.size} lengths")

        self.name = name
        self.fingerprint = hashlib.sha256(lengths.tobytes()).hexdigest()
        self.contents_fingerprint = hashlib.sha256(np.sort(lengths).tobytes()).hexdigest()
        self.source_len = lengths
        self.target_len = np.zeros_like(lengths)
        self.boundaries = [0, len(dataset)]
        self.filters: list[Filter] = []
        self._dataset = dataset
        self._collate = collate

    def load(self, row: int) -> Any:
        """Return the caller's item at this index."""
        return self._dataset[row]

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Join items with the caller's `collate_fn`, and check that the result is a dict of arguments."""
        batch = self._collate(items)
        require_keyword_arguments(batch)
        return batch

    def add_items_to_fingerprint(self) -> None:
        """Extend `contents_fingerprint`, which covers only the lengths, with a sample of the items.

        Rank 0's sample is used on every rank, since items may differ between ranks. All ranks must call it.
        """
        self.contents_fingerprint = distributed.from_master(self._hash_sample() if distributed.is_master() else "")

    def _hash_sample(self) -> str:
        """Return a fingerprint of the lengths and of a sample of the items.

        Each item is loaded under a fixed seed. If the sample still differs between two readings, the dataset has a
        random generator of its own, and only the lengths count.
        """
        is_in_memory = isinstance(self._dataset, list | tuple | TensorDataset)
        rows = evenly_spaced(len(self.source_len), _SAMPLED_IN_MEMORY if is_in_memory else _SAMPLED)
        with random_state_kept(torch.device("cpu")):
            first, second = ([self._describe_row(row) for row in rows] for _ in range(2))
        return fingerprint_of(self.contents_fingerprint, sorted(first) if first == second else None)

    def _describe_row(self, row: int) -> str:
        """Load an item under a fixed seed, and return a short text that identifies it, or "" if it cannot be read."""
        seed_host(0)
        with suppress(Exception):  # training reports an item that cannot be read
            return _describe_item(self._dataset[row])
        return ""

    def location(self, row: int) -> Location:
        """Return a `Location` whose key is the row number and whose manifest is the dataset's name."""
        return Location(key=str(row), manifest=self.name, line=None)


def _describe_item(item: Any) -> str:
    """Return a short text that identifies an item, and is the same on another machine."""
    if is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in fields(item)}
    if isinstance(item, Mapping):
        return str({key: _describe_item(value) for key, value in item.items()})
    if isinstance(item, list | tuple):
        return str([_describe_item(value) for value in item])
    if isinstance(item, torch.Tensor):
        return _describe_array((item.double() if item.is_floating_point() else item).numpy(force=True))
    if isinstance(item, float) or hasattr(item, "__array_interface__"):  # numpy's arrays and numbers, and images
        return _describe_array(np.asarray(item))
    if isinstance(item, PurePath) or (isinstance(item, str) and item.startswith("/")):
        return PurePath(item).name  # the folder may differ from one job to the next
    return fingerprint_of(item) if isinstance(item, int | str | bytes) else type(item).__name__


def _describe_array(array: np.ndarray) -> str:
    """Return a short text that identifies an array. Floats are summed and rounded, so their last bits do not count."""
    if array.dtype.kind not in "fc":
        return _describe_item(array.ravel().tolist() if array.dtype == object else array.tobytes())
    weighted = np.nan_to_num(array.real.ravel(), posinf=0, neginf=0) * np.linspace(1, 2, array.size)  # order counts
    return f"{array.size} {np.abs(weighted).sum():.3g} {weighted.clip(min=0).sum():.3g}"
