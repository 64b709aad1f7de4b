"""One or more datasets as a single numbered list of items."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from ds_train.data.dataset import Dataset, Location, advice_on_long_recordings, hours, rows_left
from ds_train.data.seeds import derive_seed, fingerprint_of
from ds_train.utils.errors import UserError

AnyDataset = TypeVar("AnyDataset", bound=Dataset)

# A plan lists every item of an epoch. A repeat factor past both of these limits is a typo, and would fill memory.
_LARGEST_USUAL_REPEAT = 100
_MOST_REPEATED_ITEMS = 100_000_000


@dataclass(frozen=True)
class LeftOut:
    """An item that is not trained on, because it is filtered out or cannot be read."""

    location: Location
    reason: str


@dataclass(frozen=True)
class _Share:
    """The usable items that one dataset gives to one data slice."""

    ids: np.ndarray
    repeat: float  # how many times an epoch uses each, on average

    def draw(self, seed: int, epoch: int) -> np.ndarray:
        """Return the item ids that this epoch uses: some repeated if the repeat factor is over 1, a subset if under.

        Epochs take consecutive parts of one fixed shuffle, so a factor of 0.1 gives a different tenth each time.
        """
        if self.repeat == 1 or len(self.ids) == 0:
            return self.ids
        count = max(1, round(len(self.ids) * self.repeat))
        shuffled = np.random.default_rng(derive_seed(seed, "repeat")).permutation(self.ids)
        positions = np.arange(epoch * count, (epoch + 1) * count) % len(shuffled)
        return np.sort(shuffled.take(positions))


class Corpus(Generic[AnyDataset]):
    """All the training data, or one validation set: what a planner cuts into batches.

    An item's id counts through all the datasets, and its row through its own. Each epoch is cut into data slices
    (`dataset_conf.data_split_num`), and every slice has its share of every dataset.
    """

    def __init__(self, datasets: Sequence[AnyDataset], repeats: Sequence[float] = (), slices: int = 1) -> None:
        self.datasets = datasets
        self.source_len = _concatenate([dataset.source_len for dataset in datasets])
        self.target_len = _concatenate([dataset.target_len for dataset in datasets])
        self._first_ids = [0, *accumulate(len(dataset.source_len) for dataset in datasets)]

        repeats = repeats or [1.0] * len(datasets)
        self.repeats = [float(repeat) for repeat in repeats]
        self.fingerprint = str(list(zip([dataset.fingerprint for dataset in datasets], self.repeats, strict=True)))

        all_slices: list[list[_Share]] = [[] for _ in range(slices)]
        for dataset, first_id, repeat in zip(datasets, self._first_ids, repeats, strict=False):
            _check_repeat(dataset, repeat)
            for shares, rows in zip(all_slices, _cut_into_slices(dataset, slices), strict=True):
                shares.append(_Share(rows + np.int32(first_id), repeat))
        self._slices = [shares for shares in all_slices if _count_items(shares) > 0]
        self.size = sum(map(_count_items, self._slices))

    @property
    def contents_fingerprint(self) -> str:
        """A hash of the items and repeat factors. Unlike `fingerprint`, it does not depend on their order."""
        contents = [dataset.contents_fingerprint for dataset in self.datasets]
        return fingerprint_of(sorted(zip(contents, self.repeats, strict=True)))

    @property
    def name(self) -> str:
        """The names of the corpus's datasets, joined with commas."""
        return ", ".join(dataset.name for dataset in self.datasets)

    @property
    def slices(self) -> int:
        """The number of data slices in an epoch, not counting empty ones."""
        return len(self._slices)

    def usable_ids(self) -> np.ndarray:
        """Return the id of each item that passes the length filters, once each."""
        return np.concatenate([share.ids for shares in self._slices for share in shares])

    def slice_ids(self, seed: int, epoch: int, data_slice: int) -> np.ndarray:
        """Return the ids of the items in this epoch and data slice, with repeat factors applied."""
        return np.concatenate([share.draw(seed, epoch) for share in self._slices[data_slice]])

    def hours(self) -> float:
        """Return the total duration of the usable items, in hours."""
        return hours(self.source_len[self.usable_ids()])

    def find(self, item_id: int) -> tuple[AnyDataset, int]:
        """Return the dataset that holds an item, and the item's row in it."""
        number = bisect_right(self._first_ids, item_id) - 1
        return self.datasets[number], int(item_id) - self._first_ids[number]

    def load(self, item_id: int) -> Any:
        """Load one item from the dataset that holds it."""
        dataset, row = self.find(item_id)
        return dataset.load(row)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Combine loaded items into the model's keyword arguments, with the first dataset's collate function."""
        return self.datasets[0].collate(items)

    def location(self, item_id: int) -> Location:
        """Return a `Location` with the item's key, and the file and line that the item came from."""
        dataset, row = self.find(item_id)
        return dataset.location(row)

    def filtered_out(self) -> Iterator[LeftOut]:
        """Yield a `LeftOut` (location and reason) for each item that is dropped or filtered out before training."""
        for dataset in self.datasets:
            yield from getattr(dataset, "dropped", tuple)()  # rows of a speech corpus that give no utterance
            for limit in dataset.filters:
                for row in limit.rows:
                    yield LeftOut(dataset.location(int(row)), limit.reason)


def _check_repeat(dataset: Dataset, repeat: float) -> None:
    """Raise a UserError if a repeat factor is so large that the epoch's plan would fill memory."""
    if repeat > _LARGEST_USUAL_REPEAT and repeat * len(dataset.source_len) > _MOST_REPEATED_ITEMS:
        raise UserError(
            f"{dataset.name}: a repeat factor of {repeat:g} makes an epoch of over {_MOST_REPEATED_ITEMS:,} items. "
            "Lower it, and raise train_conf.max_epoch."
        )


def _count_items(shares: list[_Share]) -> int:
    """Return the number of items in a data slice, before repeat factors."""
    return sum(len(share.ids) for share in shares)


def _concatenate(columns: list[np.ndarray]) -> np.ndarray:
    """Join the datasets' arrays of lengths into one, without a copy if there is only one."""
    if len(columns) == 1:
        return np.asarray(columns[0])  # no copy: it may be a mapped file that all ranks share
    return np.concatenate(columns)


def _usable_rows(dataset: Dataset) -> np.ndarray:
    """Return the numbers of the rows that pass all of a dataset's filters, or raise a UserError if there are none."""
    rows = rows_left(len(dataset.source_len), dataset.filters)
    if len(rows) == 0:
        causes = "; ".join(f"{len(limit.rows):,} {limit.reason}" for limit in dataset.filters)
        advice = advice_on_long_recordings(dataset, np.arange(len(dataset.source_len)))
        raise UserError(f"{dataset.name}: every utterance is left out: {causes or 'it is empty'}{advice}")
    return rows


def _cut_into_slices(dataset: Dataset, slices: int) -> list[np.ndarray]:
    """Split the numbers of a dataset's usable rows into `slices` arrays, some of which may be empty.

    The cuts fall between manifest files. With fewer files than slices, the rows are split evenly.
    """
    rows = _usable_rows(dataset)
    files = len(dataset.boundaries) - 1
    if files < slices:
        return np.array_split(rows, slices)

    files_per_slice = math.ceil(files / slices)
    first_files = [min(files, number * files_per_slice) for number in range(slices + 1)]
    edges = np.searchsorted(rows, [dataset.boundaries[file] for file in first_files])
    return [rows[start:end] for start, end in pairwise(edges)]
