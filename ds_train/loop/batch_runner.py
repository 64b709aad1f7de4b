"""Runs the model on one batch, for training and for validation alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ds_train.data.batches import Batch
from ds_train.data.seeds import seed_all
from ds_train.engine.engine import Engine
from ds_train.loop.watchdog import Watchdog
from ds_train.metrics.totals import DeviceTotals, TotalsReducer
from ds_train.model.memory import is_out_of_memory
from ds_train.model.snapshot import BufferSnapshot, saved_buffers
from ds_train.task import ModelOutput
from ds_train.utils.errors import RankError, one_line

Forward = Callable[[Batch], ModelOutput]


class OutOfMemory(RankError):
    """A batch has run out of memory. This ends the run, unless the batch can be split and run again."""


class BatchRunner:
    """Runs one batch for training or validation: seeds it, weights it, and names it if it fails."""

    def __init__(self, engine: Engine, watchdog: Watchdog, *, equal_weights: bool) -> None:
        self.engine = engine
        self.watchdog = watchdog
        self.reducer = TotalsReducer()
        self._equal_weights = equal_weights
        self._buffers = saved_buffers(engine.model)

    def forward(self, batch: Batch, totals: DeviceTotals, instead: Forward | None = None) -> ModelOutput:
        """Run the forward pass, add the batch's stats to `totals`, and return the model's output.

        A dummy batch adds no stats, and its output's loss weight is 0. If the runner was built with `equal_weights`, a
        real batch's loss weight is `batch.share` in place of the model's own. If `instead` is given, it runs the batch,
        and the engine does not.
        """
        if batch.seed is not None:
            seed_all(batch.seed, self.engine.device)
        output = instead(batch) if instead else self.engine.forward(batch.inputs)
        if batch.is_dummy:
            return replace(output, weight=torch.zeros_like(output.weight))
        if self._equal_weights:
            output = replace(output, weight=torch.full_like(output.weight, batch.share))
        totals.add(output.stats, output.weight)
        return output

    def snapshot_buffers(self) -> BufferSnapshot:
        """Return a copy of the model's buffers, such as BatchNorm's statistics, with a `restore` method."""
        return BufferSnapshot(self._buffers)

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """Wrap a batch's forward and backward passes, so that an error in them names the batch.

        The block also reports progress to the watchdog, and undoes a dummy batch's changes to the model's buffers.
        Running out of memory raises `OutOfMemory`.
        """
        buffers_before = self.snapshot_buffers() if batch.is_dummy else None
        self.watchdog.beat()
        try:
            yield
        except Exception as error:
            name = f"the batch of {len(batch.keys)} utterances ({batch.length} frames): {', '.join(batch.keys)}"
            if is_out_of_memory(error, len(batch.keys)):
                raise OutOfMemory(
                    f"out of memory on {name}\n  {one_line(error)}\n"
                    "  The last checkpoint is intact. Lower dataset_conf.batch_size and run the same command again."
                ) from error
            self.watchdog.activity = f"running {name}"
            raise
        if buffers_before is not None:
            buffers_before.restore()
        self.watchdog.beat()
