"""The training and validation loaders, which plan a corpus, cut the plan into steps and load their batches."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import torch

from ds_train import distributed
from ds_train.config.settings import DataSettings
from ds_train.data.batches import StepBatches, StepPosition
from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan, Planner
from ds_train.data.seeds import fingerprint_of
from ds_train.data.step_reader import PlannedStep, StepReader, read_ahead

_VALIDATION_CACHE_BYTES = 2**30  # for each set, on each rank


class TrainingLoader:
    """Yields this rank's batches for each optimizer step, from any position to the end of the run."""

    def __init__(self, corpus: Corpus, planner: Planner, settings: DataSettings, seed: int, accum_grad: int) -> None:
        self.corpus = corpus
        self.fingerprint = fingerprint_of(corpus.fingerprint, planner.fingerprint)
        self.reader = StepReader(corpus, seed, training=True)
        self.first_epoch_plans = [planner.plan_training(corpus, 0, number) for number in range(corpus.slices)]
        self.planner = planner
        self._settings = settings
        self._batches_per_step = accum_grad * distributed.world_size()

    @property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in the first epoch. Later shuffles may give a few more or fewer."""
        return sum(math.ceil(len(plan) / self._batches_per_step) for plan in self.first_epoch_plans)

    def steps(
        self, max_epoch: int, epoch: int = 0, data_slice: int = 0, batches_done: int = 0
    ) -> Generator[StepBatches, None, None]:
        """Yield this rank's loaded steps, from the given position until `max_epoch`.

        It is a single stream, so that workers read ahead across epochs.
        """
        planned = self._planned_steps(max_epoch, epoch, data_slice, batches_done)
        return read_ahead(self.reader, planned, self._settings)

    def _planned_steps(
        self, max_epoch: int, first_epoch: int, first_slice: int, batches_done: int
    ) -> Iterator[PlannedStep]:
        """Yield the item ids of each step from the given position until `max_epoch`, without loading anything."""
        for epoch in range(first_epoch, max_epoch):
            for data_slice in range(first_slice, self.corpus.slices):
                yield from _cut_into_steps(
                    self._plan(epoch, data_slice),
                    self._batches_per_step,
                    batches_done=batches_done,
                    epoch=epoch,
                    data_slice=data_slice,
                    is_last_slice=data_slice == self.corpus.slices - 1,
                )
                batches_done = 0
            first_slice = 0

    def _plan(self, epoch: int, data_slice: int) -> Plan:
        """Return the batch plan of one data slice: a stored one in the first epoch, and a new one after it."""
        if epoch == 0:
            return self.first_epoch_plans[data_slice]
        return self.planner.plan_training(self.corpus, epoch, data_slice)


class ValidationLoader:
    """Yields the same batches at every validation and world size. A small set is loaded only once."""

    def __init__(self, corpus: Corpus, planner: Planner, settings: DataSettings, seed: int) -> None:
        self.corpus = corpus
        self._plan = planner.plan_validation(corpus)
        self.reader = StepReader(corpus, seed, training=False)
        self._settings = settings
        self._cache: list[StepBatches] = []

    def steps(self) -> Iterator[StepBatches]:
        """Yield the validation set, with one batch for each rank in each step.

        Cached batches are yielded as copies, because models change their inputs in place.
        """
        if self._cache:
            for step in self._cache:
                yield step.map_tensors(torch.clone)
            return

        copies = []
        total_bytes = 0
        planned = _cut_into_steps(self._plan, distributed.world_size())
        for step in read_ahead(self.reader, planned, self._settings):
            total_bytes += sum(batch.nbytes for batch in step.batches)
            if total_bytes < _VALIDATION_CACHE_BYTES:
                copies.append(step.map_tensors(torch.clone))
            yield step
        if total_bytes < _VALIDATION_CACHE_BYTES:
            self._cache = copies


@dataclass(frozen=True)
class Loaders:
    """A run's loaders. There are none if the caller supplies the batches, as with `legacy.Trainer`."""

    training: TrainingLoader | None = None
    validation: dict[str, ValidationLoader] = field(default_factory=dict)

    @property
    def slices(self) -> int:
        """The number of data slices in a training epoch, or 1 without a training loader."""
        if self.training is None:
            return 1
        return self.training.corpus.slices

    @property
    def corpora(self) -> list[Corpus]:
        """The training corpus, followed by the validation corpora."""
        loaders = [self.training, *self.validation.values()]
        return [loader.corpus for loader in loaders if loader is not None]


def _cut_into_steps(
    plan: Plan,
    batches_per_step: int,
    *,
    batches_done: int = 0,
    epoch: int = 0,
    data_slice: int = 0,
    is_last_slice: bool = True,
) -> Iterator[PlannedStep]:
    """Yield a `PlannedStep` (position and item ids) for each `batches_per_step` batches of the plan.

    The first `batches_done` batches are skipped, but never the plan's last batch. The last step may be shorter.
    """
    # A user's own sampler may plan fewer batches than a stopped run had done; the slice still has to end.
    start = min(batches_done, len(plan) - 1)
    for first in range(start, len(plan), batches_per_step):
        end = min(first + batches_per_step, len(plan))
        ends_slice = end == len(plan)
        position = StepPosition(
            epoch=epoch,
            data_slice=data_slice,
            first_batch=first,
            batch_count=end - first,
            slice_batches=len(plan),
            ends_slice=ends_slice,
            ends_epoch=ends_slice and is_last_slice,
        )
        yield PlannedStep(position, [plan[number] for number in range(first, end)])
