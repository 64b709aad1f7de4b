"""Loads this rank's batches of a planned step. This is the code that loader workers run."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ds_train import distributed
from ds_train.data.batches import Batch, StepBatches, StepPosition, Unreadable
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import derive_seed, seed_host
from ds_train.errors import one_line


@dataclass(frozen=True)
class PlannedStep:
    """An optimizer step before anything is loaded: the item ids of its batches, for all ranks."""

    position: StepPosition
    batches: list[np.ndarray]


class StepReader(torch.utils.data.Dataset):
    """Turns a `PlannedStep` into `StepBatches`. Rank r of n takes batches r, r + n, r + 2n and so on."""

    def __init__(self, corpus: Corpus, seed: int, *, training: bool) -> None:
        self.corpus = corpus
        self._seed = seed
        self._training = training
        self._rank = distributed.rank()
        self._world_size = distributed.world_size()

    def __getitem__(self, step: PlannedStep) -> StepBatches:
        unreadable: list[Unreadable] = []
        batches = []
        for first in range(0, len(step.batches), self._world_size):
            batches.append(self._read_planned(step, first + self._rank, unreadable))
        real_batches = tuple(batch for batch in batches if batch is not None)
        if len(real_batches) == len(batches):
            return StepBatches(step.position, real_batches, tuple(unreadable))

        # Every rank must enter each collective, so a missing batch is replaced by a filler of weight zero.
        # Zero times NaN is NaN, so the filler should be a batch whose NaN would skip this step anyway.
        filler = self._first_readable_batch(step)
        is_empty = filler is None
        if filler is None:
            filler = self._any_readable_item(unreadable)
        if filler is None:
            return StepBatches(step.position, (), tuple(unreadable), is_empty)
        filled = tuple(batch or filler.as_filler() for batch in batches)
        return StepBatches(step.position, filled, tuple(unreadable), is_empty)

    def read_batch(self, ids: np.ndarray, seed: int, unreadable: list[Unreadable]) -> Batch | None:
        """The batch of those items that can be loaded. The others are added to `unreadable`."""
        return self.read_slots(dict(enumerate(ids.tolist())), seed, unreadable)

    def read_slots(self, slots: Mapping[int, int], seed: int, unreadable: list[Unreadable]) -> Batch | None:
        """As `read_batch`, for a part of a batch. Each item gets the draws that it has in the whole."""
        items = []
        loaded = {}
        for slot, item_id in slots.items():
            if self._training:
                seed_host(derive_seed(seed, slot))
            else:
                # A validation item gets the same draws whichever batch it is in.
                seed_host(derive_seed(self._seed, "utterance", item_id))
            try:
                items.append(self.corpus.load(item_id))
                loaded[slot] = item_id
            except Exception as error:  # a dataset can fail on one item in any way
                unreadable.append(Unreadable(item_id, one_line(error)))
        if not items:
            return None

        seed_host(derive_seed(seed, "collate"))
        loaded_ids = list(loaded.values())
        keys = tuple(self.corpus.location(item_id).key for item_id in loaded_ids)
        length = int(self.corpus.source_len[loaded_ids].sum())
        return Batch(self.corpus.collate(items), seed, keys, length, slots=loaded)

    def _read_planned(self, step: PlannedStep, number: int, unreadable: list[Unreadable]) -> Batch | None:
        """The step's batch of that number. Its seed follows from its position, and not from the rank that reads it."""
        if number >= len(step.batches):
            return None
        position = step.position
        number_in_slice = position.first_batch + number
        if self._training:
            seed = derive_seed(self._seed, position.epoch, position.data_slice, number_in_slice)
        else:
            seed = derive_seed(self._seed, "val", number_in_slice)
        return self.read_batch(step.batches[number], seed, unreadable)

    def _first_readable_batch(self, step: PlannedStep) -> Batch | None:
        for number in range(len(step.batches)):
            batch = self._read_planned(step, number, unreadable=[])  # the rank that owns it reports its failures
            if batch is not None:
                return batch
        return None

    def _any_readable_item(self, unreadable: list[Unreadable]) -> Batch | None:
        failures: list[Unreadable] = []
        for item_id in self.corpus.usable_ids():
            batch = self.read_batch(np.array([item_id]), self._seed, failures)
            if batch is not None:
                return batch
        unreadable.extend(failures)
        return None
