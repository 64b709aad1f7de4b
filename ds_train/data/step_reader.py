"""Loads this rank's batches of each planned step, ahead of the loop, in torch's DataLoader workers."""

import gc
import multiprocessing
import signal
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ds_train import distributed
from ds_train.config.settings import DataSettings
from ds_train.data.batches import Batch, StepBatches, StepPosition, Unreadable
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import derive_seed, seed_host
from ds_train.utils import torch_internals
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.signals import STOP_SIGNALS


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
        """Load this rank's batches of a step, with a dummy batch in place of any that is missing or unreadable."""
        unreadable: list[Unreadable] = []
        batches = []
        for first in range(0, len(step.batches), self._world_size):
            batches.append(self._read_planned(step, first + self._rank, unreadable))
        real_batches = tuple(batch for batch in batches if batch is not None)
        if len(real_batches) == len(batches):
            return StepBatches(step.position, real_batches, tuple(unreadable))

        # Every rank must enter each collective, so a missing batch is replaced by a dummy batch of weight zero.
        # Zero times NaN is NaN, so the dummy should be a batch whose NaN would skip this step anyway.
        dummy = self._first_readable_batch(step)
        is_empty = dummy is None
        if dummy is None:
            dummy = self._any_readable_item(unreadable)
        if dummy is None:
            return StepBatches(step.position, (), tuple(unreadable), is_empty)
        filled = tuple(batch or dummy.as_dummy() for batch in batches)
        return StepBatches(step.position, filled, tuple(unreadable), is_empty)

    def read_batch(self, ids: np.ndarray, seed: int, unreadable: list[Unreadable]) -> Batch | None:
        """Load and collate these items. Add those that fail to `unreadable`, and return None if all fail."""
        return self.read_slots(dict(enumerate(ids.tolist())), seed, unreadable)

    def read_slots(self, slots: Mapping[int, int], seed: int, unreadable: list[Unreadable]) -> Batch | None:
        """Load and collate a part of a batch, given as item ids by position in the whole batch, like `read_batch`.

        Each item gets the same random draws as it would in the whole batch.
        """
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
        """Load and return `step.batches[number]`, or None if there is no such batch or none of its items is readable.

        The seed depends on the batch's position in the plan, and not on the rank that reads it.
        """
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
        """Load the first readable batch of the step, whichever rank it belongs to, or return None."""
        for number in range(len(step.batches)):
            batch = self._read_planned(step, number, unreadable=[])  # the rank that owns it reports its failures
            if batch is not None:
                return batch
        return None

    def _any_readable_item(self, unreadable: list[Unreadable]) -> Batch | None:
        """Return a batch of the corpus's first readable item, or else add all items to `unreadable` and return None."""
        failures: list[Unreadable] = []
        for item_id in self.corpus.usable_ids():
            batch = self.read_batch(np.array([item_id]), self._seed, failures)
            if batch is not None:
                return batch
        unreadable.extend(failures)
        return None


def read_ahead(
    reader: StepReader, steps: Iterable[PlannedStep], settings: DataSettings
) -> Generator[StepBatches, None, None]:
    """Yield each planned step with its batches loaded, in order, read ahead by worker processes if there are any.

    Raise a UserError if no item in the whole corpus can be read. Closing the generator stops the workers.
    """
    with _without_collecting_garbage():
        iterator = iter(_data_loader(reader, steps, settings))
    try:
        for step in iterator:
            if not step.batches:
                first = step.unreadable[0]
                raise UserError(f"no utterance can be read. {reader.corpus.location(first.item_id)}: {first.reason}")
            yield step
    finally:
        if settings.num_workers > 0:
            torch_internals.stop_workers(iterator)


def _data_loader(reader: StepReader, steps: Iterable[PlannedStep], settings: DataSettings) -> DataLoader:
    """Return a torch DataLoader that loads one planned step at a time."""
    worker_options: dict[str, Any] = {}
    if settings.num_workers > 0:
        worker_options = {
            "num_workers": settings.num_workers,
            "prefetch_factor": settings.prefetch_factor,
            # Forked workers share the index and whatever a back end has patched, and start at once.
            "multiprocessing_context": multiprocessing.get_context("fork"),
            "worker_init_fn": _start_worker,
        }
    # To torch, each planned step is an index, and the reader a dataset whose items need no collating.
    return DataLoader(
        reader,
        sampler=steps,
        batch_size=None,
        collate_fn=lambda step: step,
        pin_memory=settings.pin_memory and torch.cuda.is_initialized(),
        **worker_options,
    )


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Turn off the garbage collector in the block, so that forked workers start with it off."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(worker_id: int) -> None:
    """Set up a forked loader worker: never collect the objects that it inherited, and ignore stop signals."""
    # The rank's garbage may hold a device's tensors or events, and CUDA aborts a forked process that frees those.
    gc.freeze()
    gc.enable()
    _ignore_stop_signals()


def _ignore_stop_signals() -> None:
    """Ignore stop signals in a worker. Launchers signal workers too, but the rank needs them to finish its step."""
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
