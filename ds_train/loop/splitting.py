"""A batch that has run out of memory is read again, in halves."""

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
    """Makes the smaller batches, for a training step and for validation, and keeps count of them."""

    def __init__(self, reader: StepReader, settings: DataSettings, state: RunState) -> None:
        self._reader = reader
        self._counts_items = settings.batch_type == "example"
        self._state = state
        self._failed: list[Batch] = []  # this rank's since the last report

    def halves(self, batch: Batch, unreadable: list[Unreadable]) -> list[Batch]:
        """None of a single item, which is added to `unreadable`."""
        if len(batch.slots) == 1:
            unreadable.extend(Unreadable(item_id, _TOO_LARGE) for item_id in batch.slots.values())
            [culprit] = batch.slots.values()  # the batches that held it say nothing about `batch_size`
            self._failed = [each for each in self._failed if culprit not in each.slots.values()]
            return []
        self._failed.append(replace(batch, inputs={}))
        slots = list(batch.slots)
        middle = len(slots) // 2
        return [*self._read(batch, slots[:middle], unreadable), *self._read(batch, slots[middle:], unreadable)]

    def step_again(self, step: StepBatches, failed: Batch | None) -> StepBatches:
        """All batches are read anew, because models change their inputs in place. Fillers are left out."""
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
        """Collective, once all the halves have run. Only a run's first split is told."""
        sizes = distributed.all_gather_lists(list(map(self._size_of, self._failed)))
        self._failed.clear()
        if sizes and self._state.batches_split == 0:
            log.warning(
                "a batch ran out of memory, and was run again in halves. So will others, without another warning. "
                f"About dataset_conf.batch_size={min(sizes) // 2} would fit; accum_grad can make up the rest."
            )
        self._state.batches_split += len(sizes)

    def _read(self, batch: Batch, slots: list[int], unreadable: list[Unreadable]) -> list[Batch]:
        assert batch.seed is not None
        part = self._reader.read_slots({slot: batch.slots[slot] for slot in slots}, batch.seed, unreadable)
        if part is None:
            return []
        return [replace(part, share=batch.share * len(slots) / len(batch.slots))]

    def _size_of(self, batch: Batch) -> int:
        if self._counts_items:
            return len(batch.slots)
        lengths = self._reader.corpus.source_len[list(batch.slots.values())]
        return int(lengths.max()) * len(lengths)


def free_memory() -> None:
    """To be called after the `except` block: until it ends, the traceback holds the failed batch's tensors."""
    gc.collect()
    runtime.empty_cache()
