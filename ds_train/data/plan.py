"""The batch plan: which items form each batch, and in what order. It does not depend on the number of ranks."""

from array import array
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import derive_seed

# The values of `dataset_conf.batch_sampler`. This one sorts the whole slice by length, and then shuffles the batches.
ESPNET_SAMPLER = "EspnetStyleBatchSampler"
# These are six names for one rule: shuffle the items, and sort within buffers of `sort_size`.
BUFFER_SAMPLERS = (
    "BatchSampler",
    "CustomDistributedBatchSampler",
    "CustomDistributedDynamicBatchSampler",
    "DynamicBatchLocalShuffleSampler",
    "RankFullLocalShuffleBatchSampler",
    "RankFullLocalShuffleDynamicBatchSampler",
)
STOCK_SAMPLERS = (ESPNET_SAMPLER, *BUFFER_SAMPLERS)

# `columns` and `remeasure` are listed because their effect shows in the corpus's own fingerprint.
_SETTINGS_THAT_DO_NOT_CHANGE_THE_PLAN = set(
    "num_workers prefetch_factor pin_memory max_bad_fraction index_ds columns remeasure noise reverb new_tokens".split()
) | {"pack"}  # a planner that packs says so in its own fingerprint
_ESPNET_COST_PER_TOKEN = 1.2
_PACKING_CHUNK = 65536  # packing walks this many items at a time, to keep Python's lists small


@dataclass(frozen=True)
class Plan:
    """A list of batches, each an array of item ids. It is stored flat, because a corpus may have millions."""

    ids: np.ndarray
    starts: np.ndarray  # of each batch, in `ids`
    ends: np.ndarray
    costs: np.ndarray | None = None  # each batch's relative need of memory, if its lengths do not tell that

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, position: int) -> np.ndarray:
        return self.ids[self.starts[position] : self.ends[position]]

    @property
    def batch_sizes(self) -> np.ndarray:
        """The number of items in each batch."""
        return self.ends - self.starts

    @classmethod
    def from_batches(cls, batches: list[np.ndarray]) -> "Plan":
        """Build a plan from one array of item ids for each batch."""
        sizes = np.array([len(batch) for batch in batches])
        ends = sizes.cumsum()
        return cls(np.concatenate(batches), ends - sizes, ends)

    def select(self, batches: np.ndarray) -> "Plan":
        """Return a plan with only these batches, given as positions (in their new order) or as a mask."""
        return Plan(
            self.ids, self.starts[batches], self.ends[batches], None if self.costs is None else self.costs[batches]
        )

    def per_batch(self, reduction: np.ufunc, lengths: np.ndarray) -> np.ndarray:
        """Return an array with the items' lengths reduced over each batch. `np.maximum` gives each batch's longest."""
        as_stored = np.argsort(self.starts)  # `reduceat` also walks from each batch's end to the next one's start
        bounds = np.stack([self.starts, self.ends], axis=1)[as_stored]
        up_to_the_last_end = np.append(lengths[self.ids], lengths[:1])
        results = np.empty(len(self), dtype=np.int64)
        results[as_stored] = reduction.reduceat(up_to_the_last_end, bounds.ravel())[::2]
        return results


class Planner(Protocol):
    """Cuts a corpus into batches. Every rank must get the same plan."""

    @property
    def fingerprint(self) -> str:
        """A text that changes whenever the same corpus would be planned differently."""

    def plan_training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        """Return the training batches of one data slice of one epoch."""

    def plan_validation(self, corpus: Corpus) -> Plan:
        """Return the batches of a validation set, which are the same at every validation."""


@dataclass(frozen=True)
class StockPlanner:
    """The planner for `STOCK_SAMPLERS`. docs/data.md gives their rules."""

    settings: DataSettings
    seed: int

    @property
    def fingerprint(self) -> str:
        """The seed and the non-default settings that affect the plan, as text."""
        values = self.settings.model_dump(exclude=_SETTINGS_THAT_DO_NOT_CHANGE_THE_PLAN, exclude_defaults=True)
        return str((self.seed, sorted(values.items())))

    def plan_training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        """Return the plan of batches for one data slice of one epoch, shuffled and sorted as the settings ask.

        With `drop_last` and a `batch_size` that counts items, batches that are not full are dropped, unless none is
        full.
        """
        ids = corpus.slice_ids(self.seed, epoch, data_slice)
        shuffler = np.random.default_rng(derive_seed(self.seed, "plan", epoch, data_slice))
        if self.settings.shuffle:
            ids = shuffler.permutation(ids)

        plan = self._sort_and_pack(corpus, ids)
        if self.settings.shuffle and self._is_espnet:
            plan = plan.select(shuffler.permutation(len(plan)))

        if self.settings.drop_last and self._counts_items:
            is_full = plan.batch_sizes == self.settings.batch_size
            if is_full.any():
                plan = plan.select(is_full)
        return plan

    def plan_validation(self, corpus: Corpus) -> Plan:
        """Sort and pack all usable items into batches, without shuffling."""
        return self._sort_and_pack(corpus, corpus.usable_ids())

    @property
    def _is_espnet(self) -> bool:
        """Whether the recipe's batch sampler is the ESPnet-style one."""
        return self.settings.batch_sampler == ESPNET_SAMPLER

    @property
    def _counts_items(self) -> bool:
        """Whether `batch_size` counts items, rather than frames or tokens."""
        return self.settings.batch_type == "example"

    def _sort_and_pack(self, corpus: Corpus, ids: np.ndarray) -> Plan:
        """Sort `ids` by length in place, if the sampler sorts, and return them packed into a plan of batches.

        No batch spans two sort buffers.
        """
        settings = self.settings
        sorts_in_buffers = not self._is_espnet and not self._counts_items and settings.sort_size > 0
        if sorts_in_buffers:
            buffer_size = settings.sort_size
            max_items = settings.batch_size_sample_max
        else:
            buffer_size = len(ids)
            max_items = len(ids)

        ends = array("q")
        for first in range(0, len(ids), buffer_size):
            buffer = ids[first : first + buffer_size]
            if self._is_espnet or sorts_in_buffers:
                buffer[:] = buffer[np.argsort(corpus.source_len[buffer], kind="stable")]
            ends_in_buffer = _pack(self._costs(corpus, buffer), int(settings.batch_size), max_items)
            ends.extend(first + end for end in ends_in_buffer)
        edges = np.concatenate([[0], ends])
        return Plan(ids, starts=edges[:-1], ends=edges[1:])

    def _costs(self, corpus: Corpus, ids: np.ndarray) -> np.ndarray:
        """Return how much of `batch_size` each item uses."""
        if self._counts_items:
            return np.ones(len(ids), np.int8)
        if self._is_espnet and self.settings.batch_type == "token":
            target_costs = (corpus.target_len[ids] * _ESPNET_COST_PER_TOKEN).astype(np.int32)
            return corpus.source_len[ids] + target_costs
        return corpus.source_len[ids]


def _pack(costs: np.ndarray, budget: int, max_items: int) -> array:
    """Pack consecutive items into batches within the budget, and return the index at which each batch ends.

    With padding, a batch costs its longest item times its size. A batch always has at least one item.
    """
    ends = array("q")
    size = 0
    longest = 0
    for first in range(0, len(costs), _PACKING_CHUNK):
        chunk = costs[first : first + _PACKING_CHUNK].tolist()
        for position, cost in enumerate(chunk, start=first):
            size += 1
            if cost > longest:
                longest = cost
            if size > 1 and (longest * size > budget or size > max_items):
                # This item does not fit, so it begins the next batch.
                ends.append(position)
                size = 1
                longest = cost
    ends.append(len(costs))
    return ends
