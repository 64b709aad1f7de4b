"""Transcribes whole files of any length, in batches of limited size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ds_train.data.seeds import derive_seed, seed_all
from ds_train.metrics.alignment import join_pieces
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import MIN_SECONDS, stream_audio
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.speech.scoring.decoding import SpeechDecoder

_SECONDS_IN_A_BATCH = 600


@dataclass
class FileTranscript:
    """The transcript of one file, filled in window by window."""

    source: str
    seconds: float = 0.0
    pieces: list[str] = field(default_factory=list)
    failure: str = ""  # why the file could not be read to its end

    @property
    def text(self) -> str:
        """The hypotheses of all windows, joined."""
        return join_pieces(self.pieces)


class FileTranscriber:
    """Cuts files into windows, and transcribes the windows of several files in one batch.

    `on_progress` is called with the seconds of audio in each finished batch.
    """

    def __init__(self, decoder: SpeechDecoder, window_seconds: float, on_progress: Callable[[float], object]) -> None:
        self._transcriber = decoder.transcriber
        self._seed = decoder.seed
        self._window_seconds = window_seconds
        self._on_progress = on_progress
        self._batch: list[tuple[FileTranscript, np.ndarray]] = []

    def transcribe(self, sources: Iterable[str]) -> Iterator[FileTranscript]:
        """Yield the transcript of each file in order, as soon as all its windows are decoded."""
        pending: list[FileTranscript] = []  # files that are fully read, but still have windows in the batch
        for source in sources:
            transcript = FileTranscript(source)
            for samples in self._windows(transcript):
                self._batch.append((transcript, samples))
                if self._batch_is_full():
                    self._decode_batch()
                    yield from pending
                    pending.clear()
            pending.append(transcript)
            if not self._batch:
                yield from pending
                pending.clear()
        self._decode_batch()
        yield from pending

    def _windows(self, transcript: FileTranscript) -> Iterator[np.ndarray]:
        """Yield an audio file's samples in windows that are short enough for the model.

        Record its duration, and any failure to read it, in `transcript`.
        """
        rate = self._transcriber.rate
        try:
            for samples in cut_into_windows(stream_audio(Clip(transcript.source), rate), rate, self._window_seconds):
                transcript.seconds += len(samples) / rate
                if len(samples) < MIN_SECONDS * rate:
                    raise BadUtterance(f"audio is too short (under {MIN_SECONDS} s): {transcript.source}")
                yield samples
        except BadUtterance as error:
            transcript.failure = str(error)

    def _seconds_in_batch(self) -> float:
        """Return the total duration of the windows that wait to be decoded, without padding."""
        return sum(len(samples) for _, samples in self._batch) / self._transcriber.rate

    def _batch_is_full(self) -> bool:
        """Return whether the waiting windows reach the batch size, or the limit on seconds of audio."""
        return len(self._batch) >= self._transcriber.batch_size or self._seconds_in_batch() >= _SECONDS_IN_A_BATCH

    def _decode_batch(self) -> None:
        """Transcribe the waiting windows, append each text to its file's transcript, and empty the batch."""
        if not self._batch:
            return
        seed_all(derive_seed(self._seed, "transcribe"), self._transcriber.device)  # a frontend may dither
        texts = self._transcriber.transcribe_samples([samples for _, samples in self._batch])
        for (transcript, _), text in zip(self._batch, texts, strict=True):
            transcript.pieces.append(text)
        self._on_progress(self._seconds_in_batch())
        self._batch.clear()
