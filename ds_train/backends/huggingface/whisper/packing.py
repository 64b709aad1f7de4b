"""Joins a batch's utterances into Whisper's 30 s windows, and writes each window's labels.

Whisper's encoder always takes a whole window, so a short utterance alone is mostly padding. Windows are labelled in all
the forms that Whisper was trained on, so that it does not forget any: with and without timestamps, after the previous
text, and as silence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SECONDS_PER_TIMESTAMP = 0.02

_LONGEST_PAUSE_SECONDS = 1.0  # between utterances that do not follow each other in a recording
_LATEST_FIRST_TIMESTAMP = 1.0  # decoders allow no later one
_TOKENS_BESIDE_THE_SEGMENTS = 4  # the language, the task, a last lone timestamp or "no timestamps", and the end


class Segment(NamedTuple):
    """A stretch of speech: its start and end in seconds, and its token ids. It has none if it is cut off."""

    start: float
    end: float
    tokens: list[int]


@dataclass(frozen=True)
class Piece:
    """One loaded utterance, ready to go into a window."""

    samples: np.ndarray
    segments: list[Segment]  # timed from the start of `samples`; empty if there is no text
    language: str | None  # None if the model must detect it
    dataset: Any  # these two identify the utterance
    row: int
    lead_in: np.ndarray | None = None  # the real pause after the previous row, if this one continues that recording
    has_own_times: bool = False  # the corpus gave its timestamps

    def continues(self, other: "Piece") -> bool:
        """Return whether this utterance comes right after the other one in the same recording."""
        return self.lead_in is not None and self.dataset is other.dataset and self.row == other.row + 1


@dataclass(frozen=True)
class WindowFormat:
    """The limits of a model's window, and the special tokens that label one."""

    rate: int
    samples: int
    max_labels: int
    end_id: int
    no_timestamps_id: int  # the timestamps follow it
    has_timestamps: bool

    def timestamp(self, seconds: float) -> int:
        """Return the id of the timestamp token for this time."""
        return self.no_timestamps_id + 1 + round(seconds / SECONDS_PER_TIMESTAMP)


@dataclass
class Window:
    """Audio of at most one window's length, with the utterances in it."""

    format: WindowFormat
    pieces: list[Piece] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each piece starts, in samples
    cut_off: Piece | None = None  # a further utterance, of which only the beginning fits
    cut_off_offset: int = 0

    @property
    def length(self) -> int:
        """The number of samples up to the end of the last whole utterance."""
        return self.offsets[-1] + len(self.pieces[-1].samples) if self.pieces else 0

    @property
    def label_count(self) -> int:
        """The most tokens that the window's labels can have."""
        segments = [segment for piece in self.pieces for segment in piece.segments]
        return _TOKENS_BESIDE_THE_SEGMENTS + sum(len(segment.tokens) + 2 for segment in segments)

    @property
    def can_have_timestamps(self) -> bool:
        """Whether there is text, and both the model and the limit on labels allow timestamps around it."""
        return self.format.has_timestamps and bool(self.pieces[0].segments) and self._labels_fit(0)

    @property
    def is_closed(self) -> bool:
        """Whether the last utterance ends in speech that its own timestamps mark as cut off, so nothing may follow."""
        return any(not segment.tokens for segment in self.pieces[-1].segments)

    def has_room_for(self, piece: Piece) -> bool:
        """Return whether the utterance has this window's language, and its audio and its labels both fit.

        An utterance without text, or of an unknown language, gets a window of its own.
        """
        first = self.pieces[0]
        if piece.language is None or piece.language != first.language or not (piece.segments and first.segments):
            return False
        if self.is_closed:
            return False
        labels = sum(len(segment.tokens) + 2 for segment in piece.segments)
        return self._next_offset(piece) + len(piece.samples) <= self.format.samples and self._labels_fit(labels)

    def add(self, piece: Piece) -> None:
        """Put an utterance after the last one, with the real pause between them if it continues that recording."""
        self.offsets.append(self._next_offset(piece))
        self.pieces.append(piece)

    def spread_out(self, generator: np.random.Generator) -> None:
        """Put random pauses between unrelated utterances, as far as the window has room."""
        room = self.format.samples - self.length
        pauses = generator.integers(int(_LONGEST_PAUSE_SECONDS * self.format.rate), size=len(self.pieces))
        pauses[0] = 0
        for number in range(1, len(self.pieces)):
            if self.pieces[number].continues(self.pieces[number - 1]):
                pauses[number] = 0
        if pauses.sum() > room / 2:  # the other half is left for an utterance that is cut off
            pauses = pauses * (room // 2) // pauses.sum()
        self.offsets = (self.offsets + pauses.cumsum()).tolist()

    def end_with(self, piece: Piece) -> bool:
        """Fill the rest of the window with the beginning of an utterance. Return False if it would fit whole."""
        offset = self._next_offset(piece)
        if not piece.segments or offset + piece.segments[0].end * self.format.rate <= self.format.samples:
            return False
        self.cut_off, self.cut_off_offset = piece, offset
        return True

    def audio(self) -> np.ndarray:
        """Return the window's samples, padded with zeros to its full length."""
        audio = np.zeros(self.format.samples, np.float32)
        pieces, offsets = self.pieces, self.offsets
        if self.cut_off:
            pieces, offsets = [*pieces, self.cut_off], [*offsets, self.cut_off_offset]
        for number, (piece, offset) in enumerate(zip(pieces, offsets, strict=True)):
            samples = piece.samples
            if number and piece.lead_in is not None and piece.continues(pieces[number - 1]):
                samples, offset = np.concatenate([piece.lead_in, samples]), offset - len(piece.lead_in)
            samples = samples[: len(audio) - offset]
            audio[offset : offset + len(samples)] = samples
        return audio

    def labels(self, *, with_timestamps: bool) -> list[int]:
        """Return the token ids that follow the language and the task, up to and including the end token."""
        segments = list(self._segments())
        if not with_timestamps:
            text = [token for segment in segments for token in segment.tokens]
            return [self.format.no_timestamps_id, *text, self.format.end_id]

        labels = []
        for number, (start, end, tokens) in enumerate(segments):
            if number == 0 and not self.pieces[0].has_own_times:
                start = min(start, _LATEST_FIRST_TIMESTAMP)
            labels.append(self.format.timestamp(start))
            if tokens:
                labels += [*tokens, self.format.timestamp(end)]
        if self.cut_off:
            # A start without an end tells a decoder to begin its next window after the last whole utterance.
            start = self.cut_off_offset / self.format.rate + self.cut_off.segments[0].start
            if start < self.format.samples / self.format.rate:
                labels.append(self.format.timestamp(start))
        return [*labels, self.format.end_id]

    def _segments(self) -> Iterator[Segment]:
        """Yield the segments of all whole utterances, timed from the window's start."""
        for piece, offset in zip(self.pieces, self.offsets, strict=True):
            seconds = offset / self.format.rate
            for start, end, tokens in piece.segments:
                yield Segment(seconds + start, seconds + end, tokens)

    def _next_offset(self, piece: Piece) -> int:
        """Return the sample at which this utterance would start, if it were added next."""
        if self.pieces and piece.lead_in is not None and piece.continues(self.pieces[-1]):
            return self.length + len(piece.lead_in)
        return self.length

    def _labels_fit(self, more: int) -> bool:
        """Return whether the labels stay within the decoder's limit with this many more tokens."""
        return self.label_count + more <= self.format.max_labels


def fill_windows(pieces: Sequence[Piece], window_format: WindowFormat) -> list[Window]:
    """Put the utterances into windows in their order, and start a new window whenever the next does not fit."""
    windows: list[Window] = []
    for piece in pieces:
        if not (windows and windows[-1].has_room_for(piece)):
            windows.append(Window(window_format))
        windows[-1].add(piece)
    return windows
