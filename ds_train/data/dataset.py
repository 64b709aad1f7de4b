"""What the trainer needs of a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ds_train.utils.errors import UserError

# Where items last a time, their lengths count hundredths of a second.
LENGTH_PER_SECOND = 100


@dataclass(frozen=True)
class Location:
    """Where an item came from, for messages and for bad_data.jsonl."""

    key: str
    manifest: str
    line: int | None

    def __str__(self) -> str:
        if self.line:
            return f"{self.manifest}, line {self.line}"
        return f"{self.manifest}, item {self.key}"


@dataclass(frozen=True)
class Filter:
    """The rows of a dataset that one limit on length leaves out."""

    reason: str
    rows: np.ndarray


class Dataset(Protocol):
    """Items whose lengths are known without loading them, so that every rank can plan every batch."""

    name: str
    fingerprint: str  # changes when the items do; a resumed run compares it
    contents_fingerprint: str  # the same for the same items in another order
    source_len: np.ndarray  # the length of each item's input
    target_len: np.ndarray
    boundaries: list[int]  # the row at which each of its manifests starts, and then the number of rows
    filters: list[Filter]

    def load(self, row: int) -> Any: ...

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Loaded items as the model's keyword arguments."""

    def location(self, row: int) -> Location: ...


def require_keyword_arguments(batch: object) -> None:
    if not isinstance(batch, Mapping):
        raise UserError(f"a batch must be a dict of the model's arguments, not a {type(batch).__name__}")


def hours(lengths: np.ndarray) -> float:
    """A negative length is one that is not known."""
    total = float(lengths.sum(dtype=np.int64, where=lengths > 0))
    return total / LENGTH_PER_SECOND / 3600


def evenly_spaced(total: int, count: int) -> list[int]:
    """A sample of at most `count` of the rows from 0 to `total`."""
    if total <= count:
        return list(range(total))
    return (np.arange(count) * total // count).tolist()
