"""Splits a batch that has run out of memory into halves, so that it can be run again."""

import gc
from dataclasses import replace

from ds_train import distributed
from ds_train.config.settings import DataSettings
from ds_train.data.batches import Batch, StepBatches, Unreadable
from ds_train.data.step_reader import StepReader
from ds_train.engine import runtime
from ds_train.resume.state import RunState
from ds_train.utils.log import log

_TOO_LARGE = "does not fit in memory, even alone"


class BatchSplitter:
    """Splits the training and validation batches that run out of memory, and counts them."""

    def __init__(self, reader: StepReader, settings: DataSettings, state: RunState) -> None:
        self._reader = reader
        self._counts_items = settings.batch_type == "example"
        self._state = state
        self._failed: list[Batch] = []  # this rank's failed batches since the last `report`

    def halves(self, batch: Batch, unreadable: list[Unreadable]) -> list[Batch]:
        """Read the batch's items again, and return them as up to two half batches. Record the split for `report`.

        A batch of one item cannot be split: the item is added to `unreadable`, and the result is empty.
        """
        if len(batch.slots) == 1:
            unreadable.extend(Unreadable(item_id, _TOO_LARGE) for item_id in batch.slots.values())
            [culprit] = batch.slots.values()  # batches that failed on this item say nothing about `batch_size`
            self._failed = [each for each in self._failed if culprit not in each.slots.values()]
            return []
        self._failed.append(replace(batch, inputs={}))
        slots = list(batch.slots)
        middle = len(slots) // 2
        return [*self._read(batch, slots[:middle], unreadable), *self._read(batch, slots[middle:], unreadable)]

    def reread_step(self, step: StepBatches, failed: Batch | None) -> StepBatches:
        """Return the step with its batches read again for a retry: `failed` in halves, and no dummy batches.

        Every batch is read again, because models change their inputs in place.
        """
        unreadable = list(step.unreadable)
        batches = []
        for batch in step.batches:
            if batch.is_dummy:
                continue
            if batch is failed:
                batches += self.halves(batch, unreadable)
            else:
                batches += self._read(batch, list(batch.slots), unreadable)
        return replace(step, batches=tuple(batches), unreadable=tuple(unreadable))

    def report(self) -> None:
        """Add all ranks' newly split batches to the run's `batches_split`, and warn if they are the run's first.

        All ranks must call it, after the halves have run.
        """
        sizes = distributed.all_gather_lists(list(map(self._size_of, self._failed)))
        self._failed.clear()
        if sizes and self._state.batches_split == 0:
            log.warning(
                "a batch ran out of memory, and was run again in halves. This warning is shown only once. "
                f"About dataset_conf.batch_size={min(sizes) // 2} would fit. "
                "Raise train_conf.accum_grad to keep the same total batch size."
            )
        self._state.batches_split += len(sizes)

    def _read(self, batch: Batch, slots: list[int], unreadable: list[Unreadable]) -> list[Batch]:
        """Read some of the batch's items again as a smaller batch. Return it in a list, or [] if none is readable."""
        assert batch.seed is not None
        part = self._reader.read_slots({slot: batch.slots[slot] for slot in slots}, batch.seed, unreadable)
        if part is None:
            return []
        return [replace(part, share=batch.share * len(slots) / len(batch.slots))]

    def _size_of(self, batch: Batch) -> int:
        """Return a batch's size in the unit of `dataset_conf.batch_size`: items, or frames with padding."""
        if self._counts_items:
            return len(batch.slots)
        lengths = self._reader.corpus.source_len[list(batch.slots.values())]
        return int(lengths.max()) * len(lengths)


def free_memory() -> None:
    """Collect garbage and empty the device's cache after running out of memory.

    Call it after the `except` block, because until that ends, the traceback holds the failed batch's tensors.
    """
    gc.collect()
    runtime.empty_cache()
