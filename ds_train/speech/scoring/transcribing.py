"""Transcribes whole files, however long they are, in batches that hold little memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ds_train.data.seeds import derive_seed, seed_all
from ds_train.metrics.alignment import as_prose
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import MIN_SECONDS, stream_audio
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.speech.scoring.decoding import SpeechDecoder

_SECONDS_IN_A_BATCH = 600


@dataclass
class Heard:
    """What one file has come to."""

    source: str
    seconds: float = 0.0
    pieces: list[str] = field(default_factory=list)
    failure: str = ""  # why it could not be read to its end

    @property
    def text(self) -> str:
        return as_prose(self.pieces)


class FileTranscriber:
    """Windows of several files share a batch. `on_progress` is told the seconds of each batch."""

    def __init__(self, decoder: SpeechDecoder, window_seconds: float, on_progress: Callable[[float], object]) -> None:
        self._transcriber = decoder.transcriber
        self._seed = decoder.seed
        self._window_seconds = window_seconds
        self._on_progress = on_progress
        self._batch: list[tuple[Heard, np.ndarray]] = []

    def transcribe(self, sources: Iterable[str]) -> Iterator[Heard]:
        """In their order, each as soon as it is whole."""
        read: list[Heard] = []  # to their ends, but with windows still in the batch
        for source in sources:
            heard = Heard(source)
            for samples in self._windows(heard):
                self._batch.append((heard, samples))
                if self._batch_is_full():
                    self._decode_batch()
                    yield from read
                    read.clear()
            read.append(heard)
            if not self._batch:
                yield from read
                read.clear()
        self._decode_batch()
        yield from read

    def _windows(self, heard: Heard) -> Iterator[np.ndarray]:
        rate = self._transcriber.rate
        try:
            for samples in cut_into_windows(stream_audio(Clip(heard.source), rate), rate, self._window_seconds):
                heard.seconds += len(samples) / rate
                if len(samples) < MIN_SECONDS * rate:
                    raise BadUtterance(f"audio is too short (under {MIN_SECONDS} s): {heard.source}")
                yield samples
        except BadUtterance as error:
            heard.failure = str(error)

    def _seconds_in_batch(self) -> float:
        return sum(len(samples) for _, samples in self._batch) / self._transcriber.rate

    def _batch_is_full(self) -> bool:
        return len(self._batch) >= self._transcriber.batch_size or self._seconds_in_batch() >= _SECONDS_IN_A_BATCH

    def _decode_batch(self) -> None:
        if not self._batch:
            return
        seed_all(derive_seed(self._seed, "transcribe"), self._transcriber.device)  # a frontend may dither
        texts = self._transcriber.transcribe_samples([samples for _, samples in self._batch])
        for (heard, _), text in zip(self._batch, texts, strict=True):
            heard.pieces.append(text)
        self._on_progress(self._seconds_in_batch())
        self._batch.clear()
