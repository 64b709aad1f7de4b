"""Cuts a recording at its pauses, into pieces of about a sentence. Long silences belong to no piece."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ds_train.speech.audio.clips import Clip
from ds_train.speech.audio.reading import MIN_SECONDS, stream_audio
from ds_train.speech.audio.windows import cut_into_windows, find_all_sounds

_SURE_PAUSE_SECONDS = 0.6  # the recording is cut at every pause that is this long
_SHORTEST_PAUSE_SECONDS = 0.05
_SHORTEST_PIECE_SECONDS = 0.5  # a briefer sound, such as a breath or one word, stays with a close neighbour
_CLOSE_SECONDS = 1.0
_USUAL_PIECE_SECONDS = 10.0  # a longer piece is cut again, at its longest pause
# This much of a pause stays with the sound on either side. A model of short clips has heard little silence.
_MARGIN_SECONDS = (0.1, 0.5)
_SHARE_OF_A_MARGIN = 1 / 40  # of the longest piece


class Piece(NamedTuple):
    """A part of a recording, with its times in seconds from the start of the file."""

    start: float
    end: float
    pause_before: float  # between the last sound of the piece before, and the first of this one


def cut_at_pauses(recording: Clip, rate: int, longest: float) -> list[Piece]:
    """Return the pieces of a recording, of at most `longest` seconds each. Raise `BadUtterance` if it is unreadable.

    The recording is read in blocks, so its length does not matter.
    """
    sounds, seconds = find_all_sounds(stream_audio(recording, rate), rate)
    if len(sounds) == 0:
        return []
    pauses = np.concatenate([[np.inf], sounds[1:, 0] - sounds[:-1, 1], [np.inf]])  # before each sound, and at the end
    margins = np.minimum(pauses / 2, np.clip(_SHARE_OF_A_MARGIN * longest, *_MARGIN_SECONDS))
    starts = recording.start + np.maximum(sounds[:, 0] - margins[:-1], 0)
    ends = recording.start + np.minimum(sounds[:, 1] + margins[1:], seconds)

    pieces: list[Piece] = []
    for first, stop in _runs_of_sounds(sounds, pauses):
        waiting = [(first, stop)]
        while waiting:
            first, stop = waiting.pop()
            is_too_long = ends[stop - 1] - starts[first] > min(longest, _USUAL_PIECE_SECONDS)
            if is_too_long and pauses[first + 1 : stop].max(initial=0) >= _SHORTEST_PAUSE_SECONDS:
                middle = first + 1 + int(pauses[first + 1 : stop].argmax())
                waiting += [(middle, stop), (first, middle)]
            else:
                piece = Piece(float(starts[first]), float(ends[stop - 1]), min(float(pauses[first]), seconds))
                pieces += _cut_at_quiet_points(recording, piece, rate, longest)
    rounded = (Piece(*(round(value, 3) for value in piece)) for piece in pieces)
    return [piece for piece in rounded if piece.end - piece.start > MIN_SECONDS]


def _runs_of_sounds(sounds: np.ndarray, pauses: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the number of the first sound between two sure pauses, and that of the one after the last."""
    edges = np.flatnonzero(pauses >= _SURE_PAUSE_SECONDS)
    first = 0
    for number, stop in enumerate(edges[1:-1].tolist(), start=1):
        before, after = edges[number - 1], edges[number + 1]
        # A brief sound joins the side with the shorter pause.
        ends_briefly = sounds[stop - 1, 1] - sounds[before, 0] < _SHORTEST_PIECE_SECONDS
        starts_briefly = sounds[after - 1, 1] - sounds[stop, 0] < _SHORTEST_PIECE_SECONDS
        joins = (ends_briefly and pauses[stop] < pauses[before]) or (starts_briefly and pauses[stop] < pauses[after])
        if not joins or pauses[stop] >= _CLOSE_SECONDS:
            yield first, stop
            first = stop
    yield first, len(sounds)


def _cut_at_quiet_points(recording: Clip, piece: Piece, rate: int, longest: float) -> Iterator[Piece]:
    """Yield a piece that has no pause, as over music, in parts of at most `longest` seconds."""
    if piece.end - piece.start <= longest:
        yield piece
        return
    start, _, pause = piece
    blocks = stream_audio(structs.replace(recording, start=piece.start, end=piece.end), rate)
    for window in cut_into_windows(blocks, rate, longest):
        yield Piece(start, start + len(window) / rate, pause)
        start, pause = start + len(window) / rate, 0.0
