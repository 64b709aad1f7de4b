"""The batch plan: which utterances form each batch, and in what order. It knows nothing of ranks."""

import math
from array import array
from dataclasses import dataclass

import numpy as np

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus, Filter
from ds_train.data.seeds import derive

ESPNET_SAMPLER = "EspnetStyleBatchSampler"
# FunASR gives one function these six names.
STOCK_SAMPLERS = (
    ESPNET_SAMPLER,
    "BatchSampler",
    "CustomDistributedBatchSampler",
    "CustomDistributedDynamicBatchSampler",
    "DynamicBatchLocalShuffleSampler",
    "RankFullLocalShuffleBatchSampler",
    "RankFullLocalShuffleDynamicBatchSampler",
)
_CHUNK = 65536  # packing walks this many utterances at a time, to keep Python's lists small


@dataclass(frozen=True)
class Plan:
    utterances: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, position: int) -> np.ndarray:
        return self.utterances[self.starts[position] : self.ends[position]]

    @classmethod
    def of(cls, batches: list[np.ndarray]) -> "Plan":
        sizes = np.array([len(batch) for batch in batches])
        return cls(np.concatenate(batches), sizes.cumsum() - sizes, sizes.cumsum())


@dataclass(frozen=True)
class Planner:
    """The stock samplers' rules for budget, sorting and caps."""

    settings: DataSettings
    seed: int

    def training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        members = corpus.members(self.seed, epoch, data_slice)
        shuffler = np.random.default_rng(derive(self.seed, "plan", epoch, data_slice))
        plan = self._plan(corpus, members, shuffler if self.settings.shuffle else None)
        if self.settings.drop_last and self.settings.batch_type == "example":
            full = plan.ends - plan.starts == self.settings.batch_size
            return Plan(plan.utterances, plan.starts[full], plan.ends[full]) if full.any() else plan
        return plan

    def validation(self, corpus: Corpus) -> Plan:
        return self._plan(corpus, corpus.usable(), None)

    @property
    def fingerprint(self) -> str:
        loading = {"num_workers", "prefetch_factor", "pin_memory", "max_bad_fraction", "index_ds"}
        return str((self.seed, sorted(self.settings.model_dump(exclude=loading, exclude_defaults=True).items())))

    def _plan(self, corpus: Corpus, ids: np.ndarray, shuffler: np.random.Generator | None) -> Plan:
        settings = self.settings
        is_espnet, by_count = settings.batch_sampler == ESPNET_SAMPLER, settings.batch_type == "example"
        sorts_buffers = not is_espnet and not by_count and settings.sort_size > 0
        buffer = settings.sort_size if sorts_buffers else len(ids)
        ids = shuffler.permutation(ids) if shuffler else ids.copy()
        ends = array("q")
        for first in range(0, len(ids), buffer):
            part = ids[first : first + buffer]
            if is_espnet or sorts_buffers:
                part[:] = part[np.argsort(corpus.source_len[part], kind="stable")]
            cap = settings.batch_size_sample_max if sorts_buffers else len(part)
            ends.extend(first + end for end in _pack(self._costs(corpus, part), settings.batch_size, cap))
        edges = np.concatenate([[0], ends])
        order = shuffler.permutation(len(ends)) if shuffler and is_espnet else slice(None)
        return Plan(ids, edges[:-1][order], edges[1:][order])

    def _costs(self, corpus: Corpus, ids: np.ndarray) -> np.ndarray:
        if self.settings.batch_type == "example":
            return np.ones(len(ids), np.int8)
        if self.settings.batch_sampler == ESPNET_SAMPLER and self.settings.batch_type == "token":
            return corpus.source_len[ids] + (corpus.target_len[ids] * 1.2).astype(np.int32)
        return corpus.source_len[ids]


def _pack(costs: np.ndarray, budget: int, cap: int) -> array:
    """Where each batch ends. A batch costs its longest utterance times its size, and is never empty."""
    ends, size, longest = array("q"), 0, 0
    for first in range(0, len(costs), _CHUNK):
        for position, cost in enumerate(costs[first : first + _CHUNK].tolist(), first):
            size += 1
            if cost > longest:
                longest = cost
            if size > 1 and (longest * size > budget or size > cap):
                ends.append(position)
                size, longest = 1, cost
    ends.append(len(costs))
    return ends


def length_filters(
    settings: DataSettings, source_len: np.ndarray, target_len: np.ndarray, *, already_filtered: bool = False
) -> list[Filter]:
    """FunASR's limits: its index's, unless that has applied them, and its sampler's. A row goes to the first."""
    tokens = settings.max_token_length
    limits = []
    if not already_filtered:
        limits += [
            ("under", "min_source_length", settings.min_source_length, source_len),
            ("over", "max_source_length", settings.max_source_length, source_len),
            ("under", "min_target_length", settings.min_target_length, target_len),
            ("over", "max_target_length", settings.max_target_length, target_len),
            ("over", "max_token_length", tokens or 2200, source_len + target_len),
        ]
    if settings.batch_sampler in STOCK_SAMPLERS and settings.batch_sampler != ESPNET_SAMPLER:
        if settings.batch_type == "example":
            limits.append(("over", "max_token_length", tokens or math.inf, source_len / settings.length_scale_source))
        else:
            limits.append(("over", "max_token_length", tokens or 2048, source_len))
    remaining = source_len >= 0  # a clip of unknown length is unreadable, and is listed as such when it is loaded
    filters = []
    for side, name, limit, lengths in limits:
        caught = remaining & (lengths < limit if side == "under" else lengths > limit)
        if caught.any():
            filters.append(Filter(f"{side} dataset_conf.{name}={limit:g}", np.flatnonzero(caught)))
            remaining &= ~caught
    return filters
