"""The utterances of one or more sets, numbered as one, with the recipe's filters and slices applied."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from ds_train.data.audio import FRAMES_PER_SECOND
from ds_train.data.seeds import derive
from ds_train.errors import UserError


@dataclass(frozen=True)
class Place:
    key: str
    manifest: str
    line: int | None

    def __str__(self) -> str:
        return f"{self.manifest}, line {self.line}" if self.line else f"{self.manifest}, item {self.key}"


@dataclass(frozen=True)
class LeftOut:
    place: Place
    reason: str


@dataclass(frozen=True)
class Filter:
    """The rows that a limit leaves out."""

    reason: str
    rows: np.ndarray


class UtteranceSet(Protocol):
    """A dataset whose lengths are known without reading it."""

    name: str
    fingerprint: str
    source_len: np.ndarray
    target_len: np.ndarray
    boundaries: list[int]  # where each of its manifests starts, and the last ends
    filters: list[Filter]

    def load(self, row: int) -> Any: ...

    def collate(self, items: list[Any]) -> Mapping[str, Any]: ...

    def place(self, row: int) -> Place: ...


@dataclass(frozen=True)
class _Share:
    """The usable utterances that one set gives to one slice."""

    ids: np.ndarray
    repeat: float

    def draw(self, seed: int, epoch: int) -> np.ndarray:
        """Epochs walk round one fixed shuffle, so a tenth of a set is a new tenth each time."""
        if self.repeat == 1 or not len(self.ids):
            return self.ids
        count = max(1, round(len(self.ids) * self.repeat))
        shuffled = np.random.default_rng(derive(seed, "repeat")).permutation(self.ids)
        return np.sort(shuffled.take(np.arange(epoch * count, (epoch + 1) * count) % len(shuffled)))


class Corpus:
    def __init__(self, sets: Sequence[UtteranceSet], repeats: Sequence[float] = (), slices: int = 1) -> None:
        self.sets = sets
        self._starts = [0, *accumulate(len(part.source_len) for part in sets)]
        self.source_len = _joined([part.source_len for part in sets])
        self.target_len = _joined([part.target_len for part in sets])
        repeats = repeats or [1.0] * len(sets)
        self.fingerprint = str([(part.fingerprint, float(repeat)) for part, repeat in zip(sets, repeats, strict=True)])
        by_set = [
            [_Share(ids + np.int32(start), repeat) for ids in _cut(part, slices)]
            for part, start, repeat in zip(sets, self._starts, repeats, strict=False)
        ]
        self._slices = [shares for shares in zip(*by_set, strict=True) if any(len(share.ids) for share in shares)]
        self.size = sum(len(share.ids) for shares in self._slices for share in shares)

    @property
    def name(self) -> str:
        return ", ".join(part.name for part in self.sets)

    @property
    def slices(self) -> int:
        return len(self._slices)

    def usable(self) -> np.ndarray:
        return np.concatenate([share.ids for shares in self._slices for share in shares])

    def members(self, seed: int, epoch: int, data_slice: int) -> np.ndarray:
        """The list that a slice's batch plan starts from."""
        return np.concatenate([share.draw(seed, epoch) for share in self._slices[data_slice]])

    def hours(self, ids: np.ndarray) -> float:
        return hours(self.source_len[ids])

    def load(self, utterance: int) -> Any:
        part, row = self.find(utterance)
        return part.load(row)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        return self.sets[0].collate(items)

    def place(self, utterance: int) -> Place:
        part, row = self.find(utterance)
        return part.place(row)

    def find(self, utterance: int) -> tuple[UtteranceSet, int]:
        number = bisect_right(self._starts, utterance) - 1
        return self.sets[number], int(utterance) - self._starts[number]

    def filtered_out(self) -> Iterator[LeftOut]:
        for part in self.sets:
            for limit in part.filters:
                yield from (LeftOut(part.place(int(row)), limit.reason) for row in limit.rows)


def hours(frames: np.ndarray) -> float:
    return float(frames.sum(dtype=np.int64, where=frames > 0)) / FRAMES_PER_SECOND / 3600


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    return np.asarray(columns[0]) if len(columns) == 1 else np.concatenate(columns)


def _cut(part: UtteranceSet, slices: int) -> list[np.ndarray]:
    """A list of manifests is cut between files, as FunASR does; fewer files than slices are cut evenly."""
    usable = np.ones(len(part.source_len), bool)
    for limit in part.filters:
        usable[limit.rows] = False
    ids = np.flatnonzero(usable).astype(np.int32)
    if not len(ids):
        causes = "; ".join(f"{len(limit.rows):,} {limit.reason}" for limit in part.filters)
        raise UserError(f"{part.name}: every utterance is left out: {causes or 'it is empty'}")
    files = len(part.boundaries) - 1
    if files < slices:
        return np.array_split(ids, slices)
    per_slice = -(-files // slices)
    edges = np.searchsorted(ids, [part.boundaries[min(files, number * per_slice)] for number in range(slices + 1)])
    return [ids[start:end] for start, end in pairwise(edges)]
