"""Validates Whisper: the loss and the transcripts from one pass of the encoder, and the checks of what tuning harms."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ds_train import distributed
from ds_train.backends.huggingface.batches import PADDING_LABEL
from ds_train.backends.huggingface.whisper.dataset import WhisperDataset
from ds_train.backends.huggingface.whisper.transcriber import WhisperTranscriber
from ds_train.data.batches import Batch
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.hooks.events import Transcript, ValidationReport
from ds_train.loop.batch_runner import Forward
from ds_train.metrics.normalization import words
from ds_train.metrics.stats import CER, LONG_CER, LONG_WER, LOSS, NO_SPEECH, WER
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.audio.reading import count_frames
from ds_train.speech.audio.synthetic import background_noise
from ds_train.speech.scoring.decoding import EXAMPLES, SpeechDecoder, Transcripts, gather_transcripts, transcripts_of
from ds_train.speech.scoring.error_rates import stats_of
from ds_train.task import ModelOutput

_WINDOWS_OF_JOINED_CLIPS = 4
_MOST_PASSES_PER_WINDOW = 3  # a sound model needs little more than one, and a broken one hundreds
_NOISE_CLIPS = 3
_NOISE_SECONDS = 10
_LONG_FORM = {CER.name: LONG_CER.name, WER.name: LONG_WER.name}


class _Stuck(Exception):
    """Long-form decoding hardly moves through the recording, because the model's timestamps are broken."""


@dataclass
class _PassLimit:
    """Counts the passes of long-form decoding over a recording."""

    passes_left: int

    def count(self, seconds_done: float) -> None:
        """Count one pass, and raise `_Stuck` if there were too many."""
        self.passes_left -= 1
        if self.passes_left < 0:
            raise _Stuck


@dataclass(frozen=True)
class WhisperDecoder(SpeechDecoder):
    """The training loop's `OnePassDecoder` for Whisper."""

    transcriber: WhisperTranscriber

    def cache_bytes(self) -> int:
        """Return the most memory that the keys and values of one window take."""
        return self.transcriber.cache_bytes()

    def decodes_start_alike(self) -> bool:
        """Return whether tuning has left the base model's search and suppressed tokens as they were."""
        return not self.transcriber.changed_settings

    def validate(
        self,
        corpus: Corpus[WhisperDataset],
        run_batches: Callable[[Forward], ValidationReport],
        on_progress: Callable[[], None],
        *,
        with_checks: bool,
    ) -> ValidationReport:
        """Return a set's report: its loss, its error rates and, if asked, the checks. All ranks must call it."""
        own: Transcripts = {}
        report = run_batches(partial(self._forward, corpus, set(self.decoded_ids(corpus)), own, on_progress))
        transcripts = gather_transcripts(own)
        in_order = list(transcripts.values())
        stats = report.stats | stats_of(in_order)
        if with_checks:
            with distributed.together():
                checks = self._checks(corpus, transcripts) if distributed.is_master() else {}
            stats |= distributed.from_master(checks)
        return replace(report, stats=stats, examples=in_order[:EXAMPLES])

    def _forward(
        self,
        corpus: Corpus[WhisperDataset],
        to_decode: set[int],
        found: Transcripts,
        on_progress: Callable[[], None],
        batch: Batch,
    ) -> ModelOutput:
        """Return a batch's loss and stats, and add to `found` the transcripts of those of its ids in `to_decode`.

        An utterance that is too long to have labels adds nothing to the loss, and is decoded from its audio.
        """
        ids = list(batch.slots.values())
        features, labels = batch.inputs["input_features"], batch.inputs["labels"]
        hypotheses: dict[int, str] = {}
        groups = defaultdict(list)  # of positions in the batch; one call of `generate` takes one language
        for position, item_id in enumerate(ids):
            dataset, row = corpus.find(item_id)
            has_labels = labels[position, 0] != PADDING_LABEL  # see `DecodedDataset`
            if has_labels:
                groups[dataset.language(row), item_id in to_decode].append(position)
            elif item_id in to_decode:
                hypotheses |= self.transcriber.transcribe(corpus, [item_id], lambda _: on_progress())

        outputs = []
        for (language, decodes), positions in groups.items():
            output, texts = self.transcriber.score(features[positions], labels[positions], language, decodes=decodes)
            outputs.append(output)
            hypotheses.update(zip([ids[position] for position in positions], texts, strict=False))

        found |= transcripts_of(corpus, hypotheses)
        return _combined(outputs, self.transcriber.device)

    def _checks(self, corpus: Corpus[WhisperDataset], transcripts: Transcripts) -> dict[str, float]:
        """Return the error rates of long-form decoding, and the mean probability of "no speech" on silence and noise.

        The rates are those of the set's own long recordings, or else of one that is joined from its clips.
        """
        transcriber = self.transcriber
        window_frames = count_frames(transcriber.window_samples / transcriber.rate)
        recordings = [each for item_id, each in transcripts.items() if corpus.source_len[item_id] > window_frames]
        rates = stats_of(recordings or self._joined_recording(corpus, transcripts, window_frames))
        checks = {_LONG_FORM[name]: value for name, value in rates.items() if name in _LONG_FORM}

        generator = np.random.default_rng(0)
        length = min(_NOISE_SECONDS * transcriber.rate, transcriber.window_samples)
        noises = [background_noise(length, transcriber.rate, generator) for _ in range(_NOISE_CLIPS)]
        if probabilities := transcriber.no_speech_probabilities([np.zeros(length, np.float32), *noises]):
            checks[NO_SPEECH.name] = float(np.mean(probabilities))
        return checks

    def _joined_recording(
        self, corpus: Corpus[WhisperDataset], transcripts: Transcripts, window_frames: int
    ) -> list[Transcript]:
        """Join a few clips of one language, decode them long-form, and return that transcript in a list.

        The list is empty if the model has no timestamps, or no clip has text. If decoding gets stuck, the hypothesis
        is empty.
        """
        ids = [item_id for item_id, each in transcripts.items() if words(each.reference)]
        ids.sort(key=lambda item_id: transcripts[item_id].key)  # so that the order of the manifest does not matter
        if not (ids and self.transcriber.has_timestamps):
            return []
        places = {item_id: corpus.find(item_id) for item_id in ids}
        languages = {item_id: dataset.language(row) for item_id, (dataset, row) in places.items()}
        language = languages[ids[0]]
        ids = [item_id for item_id in ids if languages[item_id] == language]
        count = math.ceil(_WINDOWS_OF_JOINED_CLIPS * window_frames / max(corpus.source_len[ids].mean(), 1))
        ids = [ids[position] for position in evenly_spaced(len(ids), count)]
        ids *= window_frames // max(int(corpus.source_len[ids].sum()), 1) + 1  # so that it is longer than a window
        try:
            samples = np.concatenate([dataset.samples(row) for dataset, row in map(places.__getitem__, ids)])
        except BadUtterance:  # a file has gone since the set was loaded
            return []

        limit = _PassLimit(_MOST_PASSES_PER_WINDOW * math.ceil(len(samples) / self.transcriber.window_samples))
        hypothesis = ""
        with suppress(_Stuck):
            hypothesis = self.transcriber.transcribe_long_form(samples, language, limit.count)
        return [Transcript("joined", " ".join(transcripts[item_id].reference for item_id in ids), hypothesis)]


def _combined(outputs: list[ModelOutput], device: torch.device) -> ModelOutput:
    """Return the weighted mean of the outputs for the parts of one batch. With no parts, it adds to no stat."""
    if not outputs:
        zero = torch.zeros((), dtype=torch.float64, device=device)
        return ModelOutput(zero, {LOSS.name: zero + math.nan}, weight=zero)
    weight = torch.stack([each.weight for each in outputs]).sum()
    stats = {
        name: torch.stack([each.stats[name] * each.weight for each in outputs]).sum() / weight
        for name in outputs[0].stats
    }
    return ModelOutput(stats[LOSS.name], stats, weight)
