"""Transcribes whole files of any length, in batches of limited size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ds_train.data.seeds import derive_seed, seed_all
from ds_train.metrics.alignment import join_pieces
from ds_train.model.memory import in_halves_if_needed
from ds_train.speech.audio.activity import is_steady, sound_bounds, split_at_pauses, split_off_steady
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.cues import Cue
from ds_train.speech.audio.reading import MIN_SECONDS, stream_audio
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.speech.scoring.decoding import TimedTranscriber, Transcriber

_SECONDS_IN_A_BATCH = 600
_SILENCE_SHOWN_SECONDS = 1.0  # a subtitle may appear this long before its speech


@dataclass
class FileTranscript:
    """The transcript of one file, filled in window by window."""

    source: str
    seconds: float = 0.0
    cues: list[Cue] = field(default_factory=list)
    failure: str = ""  # why the file could not be read to its end

    @property
    def text(self) -> str:
        """The hypotheses of all windows, joined."""
        return join_pieces([cue.text for cue in self.cues])

    def add(self, cue: Cue) -> None:
        """Append a cue that has text. One that takes no time would never be shown, so its text joins the last cue."""
        if not cue.text:
            return
        if cue.end <= cue.start and self.cues:
            last = self.cues.pop()
            cue = Cue(last.start, max(last.end, cue.end), join_pieces([last.text, cue.text]))
        self.cues.append(cue)


class FileTranscriber:
    """Cuts files into windows, and transcribes the windows of several files in one batch.

    `on_progress` is called with the seconds of audio that were done since its last call. With `as_subtitles`, the cues
    are short: they follow the model's own timestamps, or else the audio is cut at its pauses. A window of silence or of
    steady noise is not given to the model, which might make up words for it.
    """

    def __init__(
        self,
        transcriber: Transcriber,
        seed: int,
        window_seconds: float,
        on_progress: Callable[[float], object],
        *,
        as_subtitles: bool = False,
    ) -> None:
        self._as_subtitles = as_subtitles
        self._transcriber = transcriber
        self._seed = seed
        self._window_seconds = window_seconds
        self._on_progress = on_progress
        self._batch: list[tuple[FileTranscript, float, np.ndarray]] = []  # each window with its start in seconds

    def transcribe(self, sources: Iterable[str]) -> Iterator[FileTranscript]:
        """Yield the transcript of each file in order, as soon as all its windows are decoded."""
        pending: list[FileTranscript] = []  # files that are fully read, but still have windows in the batch
        for source in sources:
            transcript = FileTranscript(source)
            for start, samples in self._windows(transcript):
                self._batch.append((transcript, start, samples))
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

    def _windows(self, transcript: FileTranscript) -> Iterator[tuple[float, np.ndarray]]:
        """Yield a file's windows with their starts, and record its duration or any failure in `transcript`."""
        rate = self._transcriber.rate
        try:
            for window in cut_into_windows(stream_audio(Clip(transcript.source), rate), rate, self._window_seconds):
                if len(window) < MIN_SECONDS * rate:
                    raise BadUtterance(f"audio is too short (under {MIN_SECONDS} s): {transcript.source}")
                for samples in self._parts_of(window):
                    yield transcript.seconds, samples
                    transcript.seconds += len(samples) / rate
        except BadUtterance as error:
            transcript.failure = str(error)

    def _parts_of(self, window: np.ndarray) -> list[np.ndarray]:
        """Cut a window further: around long silences for long-form decoding, and at pauses for untimed subtitles."""
        transcriber = self._transcriber
        if not isinstance(transcriber, TimedTranscriber):
            return split_at_pauses(window, transcriber.rate) if self._as_subtitles else [window]
        return split_off_steady(window, transcriber.rate) if len(window) > transcriber.window_samples else [window]

    def _seconds_in_batch(self) -> float:
        """Return the total duration of the windows that wait to be decoded, without padding."""
        return sum(len(samples) for _, _, samples in self._batch) / self._transcriber.rate

    def _batch_is_full(self) -> bool:
        """Return whether the waiting windows reach the batch size, or the limit on seconds of audio."""
        return len(self._batch) >= self._transcriber.batch_size or self._seconds_in_batch() >= _SECONDS_IN_A_BATCH

    def _decode_batch(self) -> None:
        """Transcribe the waiting windows, append each text to its file's transcript, and empty the batch."""
        if not self._batch:
            return
        seed_all(derive_seed(self._seed, "transcribe"), self._transcriber.device)  # a frontend may dither
        cues = self._cues_of([samples for _, _, samples in self._batch])
        for (transcript, offset, samples), of_window in zip(self._batch, cues, strict=True):
            seconds = len(samples) / self._transcriber.rate
            for start, end, text in of_window:
                # A model may predict a time in the padding after the audio.
                transcript.add(Cue(offset + min(start, seconds), offset + min(end, seconds), join_pieces([text])))
        self._batch.clear()

    def _cues_of(self, windows: list[np.ndarray]) -> list[list[Cue]]:
        """Transcribe the windows, and return the cues of each, timed from its own start."""
        transcriber, rate = self._transcriber, self._transcriber.rate
        cues: list[list[Cue]] = [[] for _ in windows]
        untimed = {}
        for number, samples in enumerate(windows):
            if is_steady(samples, rate):
                self._on_progress(len(samples) / rate)
            elif isinstance(transcriber, TimedTranscriber) and (
                self._as_subtitles or len(samples) > transcriber.window_samples
            ):
                cues[number] = self._timed_cues(transcriber, samples)
            else:
                untimed[number] = samples
        if untimed:
            texts = in_halves_if_needed(transcriber.transcribe_samples, list(untimed.values()))
            for (number, samples), text in zip(untimed.items(), texts, strict=True):
                cues[number] = [Cue(*sound_bounds(samples, rate), text)]
                self._on_progress(len(samples) / rate)
        return cues

    def _timed_cues(self, transcriber: TimedTranscriber, samples: np.ndarray) -> list[Cue]:
        """Return the cues between the model's own timestamps, and report the progress as the model moves along."""
        seconds = len(samples) / self._transcriber.rate
        reported = 0.0

        def report(done: float) -> None:
            nonlocal reported
            self._on_progress(min(done, seconds) - reported)
            reported = min(done, seconds)

        cues = transcriber.transcribe_with_times(samples, report)
        report(seconds)
        return [_after_leading_silence(cue, samples, self._transcriber.rate) for cue in cues]


def _after_leading_silence(cue: Cue, samples: np.ndarray, rate: int) -> Cue:
    """Return the cue without any long silence at its start. Whisper starts a window's first cue within one second."""
    covered = samples[round(cue.start * rate) : round(cue.end * rate)]
    silence = sound_bounds(covered, rate)[0] if len(covered) else 0
    is_long = silence > _SILENCE_SHOWN_SECONDS and is_steady(covered[: round(silence * rate)], rate)
    return cue._replace(start=cue.start + silence) if is_long else cue
