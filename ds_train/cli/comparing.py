"""Decodes a corpus with a named model, and pairs two models' transcripts. `evaluate` and `export` share it."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ds_train import distributed
from ds_train.cli import models
from ds_train.cli.models import NamedModel
from ds_train.data.corpus import Corpus
from ds_train.metrics.meters import MetricLogger
from ds_train.metrics.stats import CER, WER
from ds_train.speech.audio.reading import FRAMES_PER_SECOND
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.decoding import Transcripts, gather_transcripts, transcribe_own_share
from ds_train.speech.scoring.error_rates import is_written_without_spaces
from ds_train.speech.scoring.evaluation import Evaluation
from ds_train.utils import terminal
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


@dataclass(frozen=True)
class Cost:
    """A model's runtime, size and speed."""

    runtime: str
    precision: str
    device: str
    size_bytes: int  # of the weights
    speed: float  # seconds of audio for each second of decoding, on all ranks together


@dataclass(frozen=True)
class Decoded:
    """A model's transcripts by utterance id, the corpus as that model reads it, and what the decoding took."""

    transcripts: Transcripts
    corpus: Corpus[SpeechDataset]
    cost: Cost


def decode(
    named: NamedModel,
    path: Path,
    choose: Callable[[Corpus[SpeechDataset]], list[int]],
    *,
    batch_size: int | None = None,
    trusts_code: bool,
) -> Decoded:
    """Load a model, decode the utterances whose ids `choose` returns, and free the model. All ranks must call it."""
    loaded = models.load(named, batch_size, trusts_code=trusts_code)
    corpus = Corpus([loaded.model.open_for_decoding(path, loaded.settings)])
    ids = choose(corpus)
    began = time.perf_counter()
    own_share = transcribe_own_share(loaded.transcriber, loaded.settings.seed, corpus, ids, _with_progress)
    transcripts = gather_transcripts(own_share)
    seconds = time.perf_counter() - began
    loaded.transcriber.unload()
    if not transcripts:
        raise UserError(f"no utterance of {corpus.name} can be read")

    audio_seconds = float(corpus.datasets[0].index.audio_len[list(transcripts)].sum()) / FRAMES_PER_SECOND
    device = loaded.transcriber.device.type
    cost = Cost(named.runtime, named.precision, device, loaded.weight_bytes, audio_seconds / seconds)
    return Decoded(transcripts, corpus, cost)


def on_the_same_utterances(ours: Transcripts, theirs: Transcripts | None = None) -> list[Evaluation]:
    """Return each model's evaluation on the utterances that both could decode, against the first's references."""
    if theirs is None:
        return [Evaluation(ours)]
    shared = [item_id for item_id in ours if item_id in theirs]
    if not shared or any(ours[item_id].key != theirs[item_id].key for item_id in shared):
        raise UserError("the two models' recipes read different utterances from this corpus, so they cannot be paired")
    left_out = len(ours.keys() ^ theirs.keys())
    if left_out:
        log.warning(f"only one of the models can use {left_out:,} of the utterances, so neither is scored on those")
    return [
        Evaluation({item_id: ours[item_id] for item_id in shared}),
        Evaluation({item_id: replace(ours[item_id], hypothesis=theirs[item_id].hypothesis) for item_id in shared}),
    ]


def primary_metric(sides: Iterable[NamedModel], evaluation: Evaluation) -> str:
    """Return "wer" if the references have spaces and either model is usually judged by WER, and otherwise "cer"."""
    goes_by_words = any(side.backend.primary_metric == WER.name for side in sides)
    references = (each.reference for each in evaluation.transcripts.values())
    return WER.name if goes_by_words and not is_written_without_spaces(references) else CER.name


def _with_progress(batches: list[list[int]]) -> Iterable[list[int]]:
    """Wrap the batches so that going through them shows a progress bar, or log lines if there is no terminal."""
    if sys.stdout.isatty() and distributed.is_master():
        return terminal.bar(iterable=batches, desc="decoding", unit="batch")
    return MetricLogger(emit=log.info).log_every(batches, 50, "decoding")
