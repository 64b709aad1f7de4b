"""Feeds the loop with windows, read ahead by loader workers."""

import multiprocessing
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from ds_train import distributed
from ds_train.config.settings import DataSettings
from ds_train.data.batches import PlannedStep, Span, Window, WindowReader
from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan
from ds_train.data.seeds import derive
from ds_train.errors import UserError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_CACHED_BYTES = 2**30  # of validation features, per rank


class Planning(Protocol):
    @property
    def fingerprint(self) -> str: ...

    def training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan: ...

    def validation(self, corpus: Corpus) -> Plan: ...


class TrainingFeed:
    def __init__(self, corpus: Corpus, planner: Planning, settings: DataSettings, seed: int, accum_grad: int) -> None:
        self.corpus = corpus
        self.fingerprint = f"{derive(corpus.fingerprint, planner.fingerprint):08x}"
        self.reader = _reader(corpus, seed, training=True)
        self.first_plans = [planner.training(corpus, 0, number) for number in range(corpus.slices)]
        self._planner = planner
        self._settings = settings
        self._per_step = accum_grad * distributed.world_size()

    @property
    def steps_per_epoch(self) -> int:
        """In the first epoch. Another shuffle may pack into a few more or fewer."""
        return sum(-(-len(plan) // self._per_step) for plan in self.first_plans)

    def windows(self, epoch: int, data_slice: int, batches_done: int, max_epoch: int) -> Generator[Window, None, None]:
        """One stream to the end of the run, so that workers read ahead across epochs."""
        return _load(self.reader, self._steps(epoch, data_slice, batches_done, max_epoch), self._settings)

    def _steps(self, first_epoch: int, first_slice: int, done: int, max_epoch: int) -> Iterator[PlannedStep]:
        for epoch in range(first_epoch, max_epoch):
            for number in range(first_slice, self.corpus.slices):
                plan = self._planner.training(self.corpus, epoch, number) if epoch else self.first_plans[number]
                yield from _cut(plan, self._per_step, done, epoch, number, number == self.corpus.slices - 1)
                done = 0
            first_slice = 0


class ValidationFeed:
    """The same batches at every validation and world size. A small set's features are computed once."""

    def __init__(self, corpus: Corpus, planner: Planning, settings: DataSettings, seed: int) -> None:
        self.corpus = corpus
        self.plan = planner.validation(corpus)
        self._reader = _reader(corpus, seed, training=False)
        self._settings = settings
        self._cached: list[Window] = []

    def windows(self) -> Iterator[Window]:
        if self._cached:
            yield from map(_copied, self._cached)
            return
        kept, size = [], 0
        for window in _load(self._reader, _cut(self.plan, distributed.world_size()), self._settings):
            size += sum(batch.bytes for batch in window.batches)
            if size < _CACHED_BYTES:
                kept.append(_copied(window))
            yield window
        self._cached = kept if size < _CACHED_BYTES else []


@dataclass(frozen=True)
class Feeds:
    """Both are empty where the caller brings the batches."""

    training: TrainingFeed | None = None
    validation: dict[str, ValidationFeed] = field(default_factory=dict)

    @property
    def slices(self) -> int:
        return self.training.corpus.slices if self.training else 1

    @property
    def corpora(self) -> list[Corpus]:
        return [feed.corpus for feed in (self.training, *self.validation.values()) if feed]


def _reader(corpus: Corpus, seed: int, *, training: bool) -> WindowReader:
    return WindowReader(corpus, seed, distributed.rank(), distributed.world_size(), training=training)


def _copied(window: Window) -> Window:
    batches = tuple(batch.with_tensors(torch.clone) for batch in window.batches)
    return Window(window.span, batches, window.unreadable, window.is_empty)


def _cut(
    plan: Plan, per_step: int, done: int = 0, epoch: int = 0, data_slice: int = 0, is_last_slice: bool = True
) -> Iterator[PlannedStep]:
    # A user's own sampler may plan fewer batches than a stopped run had done; the slice still has to end.
    for first in range(min(done, len(plan) - 1), len(plan), per_step):
        last = min(first + per_step, len(plan))
        ends = last == len(plan)
        span = Span(epoch, data_slice, first, last - first, len(plan), ends, ends and is_last_slice)
        yield PlannedStep(span, [plan[position] for position in range(first, last)])


def _load(reader: WindowReader, steps: Iterable[PlannedStep], settings: DataSettings) -> Generator[Window, None, None]:
    workers = settings.num_workers
    loader: DataLoader = DataLoader(
        reader,
        batch_size=None,
        sampler=steps,
        collate_fn=lambda window: window,
        num_workers=workers,
        prefetch_factor=settings.prefetch_factor if workers else None,
        pin_memory=settings.pin_memory and torch.cuda.is_initialized(),
        # Forked workers share the index and FunASR's patched classes, and start at once.
        multiprocessing_context=multiprocessing.get_context("fork") if workers else None,
        worker_init_fn=_leave_signals_to_the_rank,
    )
    windows: Any = iter(loader)
    try:
        for window in windows:
            if not window.batches:
                utterance, reason = window.unreadable[0]
                raise UserError(f"no utterance can be read. {reader.describe(utterance)}: {reason}")
            yield window
    finally:
        if workers:
            windows._shutdown_workers()
            for worker in windows._workers:
                worker.kill()  # one that is stuck ignores the SIGTERM that torch sends


def _leave_signals_to_the_rank(worker: int) -> None:
    """Launchers signal workers too, and the rank still needs them to finish its step."""
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
