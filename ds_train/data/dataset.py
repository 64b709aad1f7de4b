"""The interface that the trainer needs from a dataset, and helpers for items' lengths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ds_train.utils.errors import UserError

# The lengths of audio items are in frames of 10 ms.
LENGTH_PER_SECOND = 100
HOW_TO_CUT = "`ds-train prepare` cuts long recordings, with their transcripts, into spans that can be trained on."

_LONGEST_USUAL_SECONDS = 20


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
    contents_fingerprint: str  # like `fingerprint`, but independent of the items' order
    source_len: np.ndarray  # the length of each item's input
    target_len: np.ndarray
    boundaries: list[int]  # the row at which each of its manifests starts, and then the number of rows
    filters: list[Filter]

    def load(self, row: int) -> Any:
        """Load the item in this row. An exception marks the item as unreadable, and the run skips it."""

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Combine loaded items into a batch: a dict of the model's keyword arguments."""

    def location(self, row: int) -> Location:
        """Return a `Location` with the key, file and line of the item in this row, for messages."""


def require_keyword_arguments(batch: object) -> None:
    """Raise a UserError unless the batch is a mapping, which can be passed to the model as keyword arguments."""
    if not isinstance(batch, Mapping):
        raise UserError(f"a batch must be a dict of the model's arguments, not a {type(batch).__name__}")


def hours(lengths: np.ndarray) -> float:
    """Return the sum of lengths in 10 ms frames, in hours. Negative lengths mean unknown, and are skipped."""
    total = float(lengths.sum(dtype=np.int64, where=lengths > 0))
    return total / LENGTH_PER_SECOND / 3600


def advice_on_long_recordings(dataset: Dataset, rows: np.ndarray) -> str:
    """Return the end of a message about rows that are left out: how to cut them, if they are long recordings."""
    is_speech = hasattr(dataset, "clip")
    is_long = is_speech and dataset.source_len[rows].max(initial=0) > _LONGEST_USUAL_SECONDS * LENGTH_PER_SECOND
    return f". {HOW_TO_CUT}" if is_long else ""


def rows_left(count: int, filters: Iterable[Filter]) -> np.ndarray:
    """Return the numbers of those of `count` rows that none of the filters leaves out."""
    is_usable = np.ones(count, bool)
    for each in filters:
        is_usable[each.rows] = False
    return np.flatnonzero(is_usable).astype(np.int32)


def evenly_spaced(total: int, count: int) -> list[int]:
    """Return at most `count` evenly spaced indices from `range(total)`."""
    if total <= count:
        return list(range(total))
    return (np.arange(count) * total // count).tolist()
