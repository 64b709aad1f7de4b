"""Reads steps ahead of the loop, in torch's loader processes."""

import gc
import multiprocessing
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from ds_train import torch_internals
from ds_train.config.settings import DataSettings
from ds_train.data.batches import StepBatches
from ds_train.data.step_reader import PlannedStep, StepReader
from ds_train.errors import UserError
from ds_train.signals import STOP_SIGNALS


def read_ahead(
    reader: StepReader, steps: Iterable[PlannedStep], settings: DataSettings
) -> Generator[StepBatches, None, None]:
    """The loaded steps, in order. Closing the generator ends the workers."""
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
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(worker_id: int) -> None:
    # The rank's garbage may hold a device's tensors or events, and CUDA aborts a forked process that frees those.
    gc.freeze()
    gc.enable()
    _leave_signals_to_the_rank()


def _leave_signals_to_the_rank() -> None:
    """Launchers signal workers too, and the rank still needs them to finish its step."""
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
