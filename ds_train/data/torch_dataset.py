"""The datasets that a caller passes to `ds_train.train`."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ds_train.data.dataset import Filter, Location, require_keyword_arguments
from ds_train.errors import UserError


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
        self.former_fingerprint = self.fingerprint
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

    def location(self, row: int) -> Location:
        return Location(key=str(row), manifest=self.name, line=None)
