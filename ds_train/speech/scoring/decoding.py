"""Transcribes a corpus on all ranks, the same way at any world size. Validation and `ds-train evaluate` share it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from ds_train import distributed
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.data.seeds import derive_seed, seed_all
from ds_train.hooks.events import Transcript
from ds_train.metrics.former_normalization import was_scored_differently
from ds_train.metrics.normalization import words
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.error_rates import stats_of

_EXAMPLES = 5
_NEW_SCORING = "scoring 2"  # runs store it, within the fingerprint of their validation set

IdBatches = list[list[int]]


class Transcriber(Protocol):
    """A back end's inference. It holds a plain model of its own: decoding alters a live model, and hangs at stage 3."""

    device: torch.device
    batch_size: int  # 1 for a model that cannot decode batches
    rate: int  # of the samples that it takes

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy them to the device as they come. A run's initial weights are decoded as the base model is."""

    def unload(self) -> None:
        """Give their memory back."""

    def decoding_choices(self, corpus: Corpus) -> str:
        """Describe where this corpus is decoded otherwise than the base model's defaults would. Usually empty.

        Scores are comparable only while this stays the same.
        """

    def transcribe(self, corpus: Corpus, ids: Sequence[int]) -> dict[int, str]:
        """The text heard in each utterance. Unreadable ones are left out."""

    def transcribe_samples(self, clips: Sequence[np.ndarray]) -> list[str]:
        """For audio that is in no corpus."""


@dataclass(frozen=True)
class SpeechDecoder:
    """The loop's `Decoder` for speech: character and word error rates."""

    transcriber: Transcriber
    seed: int
    max_utterances: int = 0  # 0 or less: all

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        self.transcriber.load(weights, are_initial=are_initial)

    def unload(self) -> None:
        self.transcriber.unload()

    def score(
        self, corpus: Corpus[SpeechDataset], after_batch: Callable[[], None]
    ) -> tuple[dict[str, float], list[Transcript]]:
        def each_batch(batches: IdBatches) -> Iterator[list[int]]:
            for ids in batches:
                yield ids
                after_batch()

        transcripts = list(gather_transcripts(self.transcribe_own_share(corpus, each_batch)).values())
        return stats_of(transcripts), transcripts[:_EXAMPLES]

    def decoded_ids(self, corpus: Corpus) -> list[int]:
        """Return the ids of the utterances to decode, in the manifest's order. A limit takes evenly spaced ones."""
        ids = corpus.usable_ids()
        if self.max_utterances > 0:
            ids = ids[evenly_spaced(len(ids), self.max_utterances)]
        return ids.tolist()

    def fingerprint(self, corpus: Corpus[SpeechDataset]) -> str:
        """Describe how the corpus is decoded and scored, apart from which of its utterances are.

        Scores are comparable only while this stays the same. It is empty where those of earlier releases still stand.
        """
        references = [dataset.text(row) for dataset, row in map(corpus.find, self.decoded_ids(corpus))]
        parts = [self.transcriber.decoding_choices(corpus)]
        if any(map(was_scored_differently, references)) or not any(map(words, references)):
            parts.append(_NEW_SCORING)
        return "; ".join(filter(None, parts))

    def transcribe_own_share(
        self, corpus: Corpus[SpeechDataset], each_batch: Callable[[IdBatches], Iterable[list[int]]]
    ) -> dict[int, Transcript]:
        batches = self._batches(corpus)
        while len(batches) % distributed.world_size():
            batches.append([])  # every rank takes as many turns, so that each turn can end in a collective
        own_batches = batches[distributed.rank() :: distributed.world_size()]

        transcripts = {}
        for ids in each_batch(own_batches):
            if not ids:
                continue
            seed_all(derive_seed(self.seed, "decode", ids[0]), self.transcriber.device)
            for item_id, hypothesis in self.transcriber.transcribe(corpus, ids).items():
                dataset, row = corpus.find(item_id)
                transcripts[item_id] = Transcript(dataset.location(row).key, dataset.text(row), hypothesis)
        return transcripts

    def _batches(self, corpus: Corpus) -> IdBatches:
        ids = self.decoded_ids(corpus)
        size = self.transcriber.batch_size
        return [ids[first : first + size] for first in range(0, len(ids), size)]


def gather_transcripts(own_share: dict[int, Transcript]) -> dict[int, Transcript]:
    """Collective: those of all ranks, in the manifest's order."""
    by_id = dict(distributed.all_gather_lists(own_share.items()))
    return {item_id: by_id[item_id] for item_id in sorted(by_id)}
