"""Adapts the PyTorch datasets that a caller passes to `ds_train.train`."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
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
        return self._dataset[row]

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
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

        An item counts only if it is the same under two seeds, so random augmentation does not look like a change.
        """
        is_in_memory = isinstance(self._dataset, list | tuple | TensorDataset)
        rows = evenly_spaced(len(self.source_len), _SAMPLED_IN_MEMORY if is_in_memory else _SAMPLED)
        with random_state_kept(torch.device("cpu")):
            first, second = (self._describe_rows(rows, seed) for seed in (0, 1))
        return fingerprint_of(self.contents_fingerprint, sorted(first & second))

    def _describe_rows(self, rows: Iterable[int], seed: int) -> set[str]:
        """Load these rows under a seed, and return a short description of each readable item."""
        seed_host(seed)
        descriptions = set()
        for row in rows:
            with suppress(Exception):  # training reports an item that cannot be read
                descriptions.add(_describe_item(self._dataset[int(row)]))
        return descriptions

    def location(self, row: int) -> Location:
        """Return an item's row number and the dataset's name, for messages."""
        return Location(key=str(row), manifest=self.name, line=None)


def _describe_item(item: Any) -> str:
    """Return a short text that identifies an item. Floats are rounded, so that it is the same on other machines."""
    if isinstance(item, Mapping):
        return str({key: _describe_item(value) for key, value in item.items()})
    if isinstance(item, list | tuple):
        return str([_describe_item(value) for value in item])
    if isinstance(item, np.ndarray | np.number | float | torch.Tensor):
        values = torch.as_tensor(item).detach().cpu().flatten()
        if not values.is_floating_point():
            return fingerprint_of(values.tolist())
        weighted = values.double() * torch.linspace(1, 2, len(values))  # so that their order counts
        return f"{len(values)} {weighted.abs().sum():.3g} {weighted.clamp(min=0).sum():.3g}"
    return repr(item) if isinstance(item, int | str) else type(item).__name__
