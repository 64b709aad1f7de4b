"""Any map-style PyTorch dataset as a set of utterances."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ds_train.data.corpus import Filter, Place
from ds_train.errors import UserError


class TorchDataset:
    def __init__(self, name: str, dataset: Any, collate: Callable[[list[Any]], Mapping[str, Any]]) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(f"the {name} dataset needs __len__ and __getitem__, so that its batches can be planned")
        self.name = name
        self._dataset = dataset
        self._collate = collate
        self.filters: list[Filter] = []
        self.boundaries = [0, len(dataset)]
        self.source_len = np.array(getattr(dataset, "lengths", np.zeros(len(dataset))), dtype=np.int32)
        if self.source_len.shape != (len(dataset),):
            raise UserError(f"the {name} dataset has {len(dataset)} items, and {self.source_len.size} lengths")
        self.target_len = np.zeros_like(self.source_len)
        self.fingerprint = hashlib.sha256(self.source_len.tobytes()).hexdigest()

    def load(self, row: int) -> Any:
        return self._dataset[row]

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        batch = self._collate(items)
        if not isinstance(batch, Mapping):
            raise UserError(f"a batch must be a dict of the model's arguments, not a {type(batch).__name__}")
        return batch

    def place(self, row: int) -> Place:
        return Place(str(row), self.name, None)
