"""Transcribes a corpus on all ranks, with the same result on any number of GPUs.

Validation and `ds-train evaluate` both use it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from ds_train import distributed
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.data.seeds import derive_seed, seed_all
from ds_train.hooks.events import Transcript
from ds_train.metrics.former_normalization import was_scored_differently
from ds_train.metrics.normalization import words
from ds_train.model.memory import in_halves_if_needed
from ds_train.speech.audio.cues import Cue
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.error_rates import stats_of

EXAMPLES = 5  # transcripts of each validation set that the report shows
_NEW_SCORING = "scoring 2"  # do not change: runs store it in the fingerprint of their validation set

IdBatches = list[list[int]]
Transcripts = dict[int, Transcript]  # by utterance id


class Hints(NamedTuple):
    """How a caller would like clips to be transcribed. A model follows the hints that it can."""

    language: str = ""  # in any spelling; if it is empty or unknown, the model's default is used
    ends_loops: bool = False  # stop early if the model repeats itself, which saves time
    spells_numbers: bool = False  # write "four", and not "4"


NO_HINTS = Hints()


class Transcriber(Protocol):
    """The interface to inference, in torch or in an export's runtime."""

    device: torch.device
    batch_size: int  # 1 for a model that cannot decode batches
    rate: int  # the sample rate that `transcribe_samples` expects

    def unload(self) -> None:
        """Free the memory of the loaded weights."""

    def transcribe(self, corpus: Corpus, ids: Sequence[int]) -> dict[int, str]:
        """Return the hypothesis for each of these utterances, by id. Unreadable ones are left out."""

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return the hypothesis for each array of samples. This is for audio that is not in a corpus.

        If the model can tell that there is no speech, the hypothesis is empty.
        """


class TorchTranscriber(Transcriber, Protocol):
    """A back end's `Transcriber`, which can take any of a run's checkpoints.

    It holds its own plain copy of the model, because decoding would alter the model being trained, and would hang at
    ZeRO stage 3.
    """

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy the named weights to the device, one at a time.

        Set `are_initial` for a run's initial weights, which are decoded with the base model's settings.
        """

    def decoding_choices(self, corpus: Corpus) -> str:
        """Describe how the decoding of this corpus differs from the base model's defaults, or return "".

        Scores are comparable only while this stays the same.
        """


@runtime_checkable
class TimedTranscriber(Protocol):
    """A `Transcriber` whose model also says when each part of its text was spoken."""

    window_samples: int  # a longer clip is decoded window after window

    def transcribe_with_times(self, samples: np.ndarray, on_progress: Callable[[float], None]) -> list[Cue]:
        """Return the timed parts of a clip's hypothesis. Call `on_progress` with the seconds that are done so far."""


@runtime_checkable
class TextWeigher(Protocol):
    """A `Transcriber` whose model can also say how well a given text fits a clip."""

    def evidence_for(self, clips: Sequence[np.ndarray], texts: Sequence[str], language: str = "") -> list[float]:
        """Return how much more likely each text is after its clip than after silence, in nats for each token."""


@dataclass(frozen=True)
class SpeechDecoder:
    """The training loop's `Decoder` for speech. It transcribes a set, and computes CER and WER."""

    transcriber: TorchTranscriber
    seed: int
    max_utterances: int = 0  # 0 or less: all

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Load the named weights into the transcriber's model."""
        self.transcriber.load(weights, are_initial=are_initial)

    def unload(self) -> None:
        """Free the memory of the transcriber's weights."""
        self.transcriber.unload()

    def cache_bytes(self) -> int:
        """Return 0, because what decoding needs beside the weights is not known for every model."""
        return 0

    def decodes_start_alike(self) -> bool:
        """Return True, because the initial weights are decoded with the same settings as the tuned ones."""
        return True

    def score(
        self, corpus: Corpus[SpeechDataset], after_batch: Callable[[], None]
    ) -> tuple[dict[str, float], list[Transcript]]:
        """Transcribe the corpus, and return its error rates and a few example transcripts.

        `after_batch` is called after each batch. All ranks must call it.
        """

        def each_batch(batches: IdBatches) -> Iterator[list[int]]:
            """Yield the batches, and call `after_batch` after each."""
            for ids in batches:
                yield ids
                after_batch()

        own_share = transcribe_own_share(self.transcriber, self.seed, corpus, self.decoded_ids(corpus), each_batch)
        transcripts = list(gather_transcripts(own_share).values())
        return stats_of(transcripts), transcripts[:EXAMPLES]

    def decoded_ids(self, corpus: Corpus) -> list[int]:
        """Return the ids of the utterances to decode, in the manifest's order. A limit takes evenly spaced ones."""
        return sample_ids(corpus, self.max_utterances)

    def fingerprint(self, corpus: Corpus[SpeechDataset]) -> str:
        """Return a string that describes how the corpus is decoded and scored, but not which utterances are.

        Scores are comparable only while this stays the same. It is empty if the scores of earlier releases are still
        comparable.
        """
        references = [dataset.text(row) for dataset, row in map(corpus.find, self.decoded_ids(corpus))]
        parts = [self.transcriber.decoding_choices(corpus)]
        if any(map(was_scored_differently, references)) or not any(map(words, references)):
            parts.append(_NEW_SCORING)
        return "; ".join(filter(None, parts))


def sample_ids(corpus: Corpus, limit: int) -> list[int]:
    """Return the ids of up to `limit` evenly spaced usable utterances, or of all if `limit` is 0 or less."""
    ids = corpus.usable_ids()
    if limit > 0:
        ids = ids[evenly_spaced(len(ids), limit)]
    return ids.tolist()


def transcribe_own_share(
    transcriber: Transcriber,
    seed: int,
    corpus: Corpus[SpeechDataset],
    ids: list[int],
    each_batch: Callable[[IdBatches], Iterable[list[int]]],
) -> Transcripts:
    """Transcribe this rank's batches of these utterances, and return the transcripts by utterance id.

    `each_batch` wraps the iteration over the batches, for example to show progress.
    """
    size = transcriber.batch_size
    batches = [ids[first : first + size] for first in range(0, len(ids), size)]
    while len(batches) % distributed.world_size():
        batches.append([])  # all ranks need as many batches, because each may end in a collective
    own_batches = batches[distributed.rank() :: distributed.world_size()]

    transcripts: Transcripts = {}
    for batch in each_batch(own_batches):
        if not batch:
            continue
        seed_all(derive_seed(seed, "decode", batch[0]), transcriber.device)
        hypotheses = in_halves_if_needed(lambda some: transcriber.transcribe(corpus, some).items(), batch)
        transcripts |= transcripts_of(corpus, dict(hypotheses))
    return transcripts


def transcripts_of(corpus: Corpus[Any], hypotheses: dict[int, str]) -> Transcripts:
    """Return each hypothesis together with the key and the reference of its utterance."""
    transcripts = {}
    for item_id, hypothesis in hypotheses.items():
        dataset, row = corpus.find(item_id)
        transcripts[item_id] = Transcript(dataset.location(row).key, dataset.text(row), hypothesis)
    return transcripts


def gather_transcripts(own_share: Transcripts) -> Transcripts:
    """Return the transcripts of all ranks by id, in the manifest's order. All ranks must call it."""
    by_id = dict(distributed.all_gather_lists(own_share.items()))
    return {item_id: by_id[item_id] for item_id in sorted(by_id)}
