"""Transcribes a corpus on all ranks, the same way at any world size. Validation and `evaluate` share it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import derive, seed_all
from ds_train.data.survey import evenly_spaced
from ds_train.metrics.error_rates import Transcript


class Transcriber(Protocol):
    """Holds a plain model of its own: decoding alters a live model, and hangs at stage 3."""

    device: torch.device
    takes_batches: bool

    def load(self, weights: Weights) -> None: ...

    def transcribe(self, corpus: Corpus, utterances: Sequence[int]) -> dict[int, Transcript]:
        """Unreadable utterances are left out."""


@dataclass(frozen=True)
class Decoding:
    transcriber: Transcriber
    batch_size: int
    max_utterances: int
    seed: int

    def transcribe(self, corpus: Corpus, watch: Callable[[list[Any]], Iterable[Any]]) -> dict[int, Transcript]:
        """This rank's share. Batches follow the manifest's order; a limit takes evenly spaced utterances."""
        chosen = corpus.usable()
        if self.max_utterances > 0:
            chosen = chosen[evenly_spaced(len(chosen), self.max_utterances)]
        size = self.batch_size if self.transcriber.takes_batches else 1
        batches = [chosen[first : first + size].tolist() for first in range(0, len(chosen), size)]
        mine: dict[int, Transcript] = {}
        for batch in watch(batches[distributed.rank() :: distributed.world_size()]):
            seed_all(derive(self.seed, "decode", batch[0]), self.transcriber.device)
            mine |= self.transcriber.transcribe(corpus, batch)
        return mine


def from_all_ranks(mine: dict[int, Transcript]) -> list[Transcript]:
    everyone = {utterance: row for part in distributed.gather(mine) for utterance, row in part.items()}
    return [everyone[utterance] for utterance in sorted(everyone)]
