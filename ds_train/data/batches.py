"""Turns planned steps into this rank's batches. This is the code that loader workers run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ds_train.data.corpus import Corpus, Place
from ds_train.data.seeds import derive, seed_host
from ds_train.errors import one_line
from ds_train.task import map_tensors


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, Any]
    seed: int | None  # for the model's own randomness
    keys: tuple[str, ...]  # one for each utterance
    frames: int = 0
    is_filler: bool = False  # run only so that this rank enters every collective; its weight is zero

    @property
    def bytes(self) -> int:
        sizes: list[int] = []
        map_tensors(self.inputs, lambda tensor: sizes.append(tensor.nbytes))
        return sum(sizes)

    def with_tensors(self, function: Any) -> "Batch":
        return replace(self, inputs=map_tensors(self.inputs, function))

    def as_filler(self) -> "Batch":
        # Models change their inputs in place, so a second use needs a copy.
        return replace(self.with_tensors(torch.clone), is_filler=True)


@dataclass(frozen=True)
class Span:
    """Where an optimizer step lies in the plan. Batches are counted over all ranks."""

    epoch: int
    data_slice: int
    first: int
    size: int
    slice_batches: int
    ends_slice: bool
    ends_epoch: bool


@dataclass(frozen=True)
class Window:
    """This rank's part of one optimizer step. Every rank has the same number of batches."""

    span: Span
    batches: tuple[Batch, ...]
    unreadable: tuple[tuple[int, str], ...] = ()  # utterance and reason
    is_empty: bool = False  # no batch of the step could be read

    def pin_memory(self) -> "Window":
        return replace(self, batches=tuple(batch.with_tensors(torch.Tensor.pin_memory) for batch in self.batches))


@dataclass(frozen=True)
class PlannedStep:
    span: Span
    batches: list[np.ndarray]


class WindowReader(torch.utils.data.Dataset):
    def __init__(self, corpus: Corpus, seed: int, rank: int, world_size: int, *, training: bool) -> None:
        self._corpus = corpus
        self._seed = seed
        self._rank = rank
        self._world_size = world_size
        self._training = training

    def __getitem__(self, step: PlannedStep) -> Window:
        unreadable: list[tuple[int, str]] = []
        turns = -(-len(step.batches) // self._world_size)
        mine = [self._read(step, self._rank + turn * self._world_size, unreadable) for turn in range(turns)]
        if all(mine):
            return Window(step.span, tuple(filter(None, mine)), tuple(unreadable))
        # Zero times NaN is NaN, so a filler must be a batch whose NaN would skip this step anyway.
        own = next(filter(None, (self._read(step, number, []) for number in range(len(step.batches)))), None)
        filler = own or self._any_batch(unreadable)
        batches = tuple(batch or filler.as_filler() for batch in mine) if filler else ()
        return Window(step.span, batches, tuple(unreadable), is_empty=own is None)

    def _read(self, step: PlannedStep, number: int, unreadable: list[tuple[int, str]]) -> Batch | None:
        if number >= len(step.batches):
            return None
        span = step.span
        place = (span.epoch, span.data_slice, span.first + number) if self._training else ("val", span.first + number)
        return self.read(step.batches[number], derive(self._seed, *place), unreadable)

    def read(self, utterances: np.ndarray, seed: int, unreadable: list[tuple[int, str]]) -> Batch | None:
        """The batch of those utterances that can be read. The others are added to `unreadable`."""
        items, loaded = [], []
        for slot, utterance in enumerate(utterances.tolist()):
            seed_host(derive(seed, slot) if self._training else derive(self._seed, "utterance", utterance))
            try:
                items.append(self._corpus.load(utterance))
                loaded.append(utterance)
            except Exception as error:  # a dataset can fail on one item in any way
                unreadable.append((utterance, one_line(error)))
        if not items:
            return None
        seed_host(derive(seed, "collate"))
        keys = tuple(self._corpus.place(utterance).key for utterance in loaded)
        return Batch(self._corpus.collate(items), seed, keys, int(self._corpus.source_len[loaded].sum()))

    def describe(self, utterance: int) -> Place:
        return self._corpus.place(utterance)

    def _any_batch(self, unreadable: list[tuple[int, str]]) -> Batch | None:
        failures: list[tuple[int, str]] = []
        for utterance in self._corpus.usable():
            if batch := self.read(np.array([utterance]), self._seed, failures):
                return batch
        unreadable += failures
        return None
