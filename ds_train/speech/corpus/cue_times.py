"""Moves the loose times of subtitles into the pauses of their recording, so that no word is cut."""

import math
from contextlib import suppress
from itertools import pairwise

import numpy as np
from msgspec import structs

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.cues import Cue
from ds_train.speech.audio.reading import read_audio, stream_audio
from ds_train.speech.audio.windows import find_all_sounds, quietest
from ds_train.speech.corpus.text_files import join_lines

_SHORTEST_PAUSE_SECONDS = 0.05
_TOLERANCE_SECONDS = 0.06  # the edge of a pause is not known more exactly
_SHARE_OF_EXACT_TIMES = 0.9  # if this many times of a file lie in pauses, they were set with care
_REACH_SECONDS = 0.8  # how far a time may be off
_AMPLE_PAUSE_SECONDS = 0.6  # a longer pause is no more likely to lie between two cues
_COST_OF_DISTANCE = 0.4  # in seconds of a pause's length, for each second that it is away
_MARGIN_SECONDS = 0.1
_REACH_WITHOUT_A_PAUSE_SECONDS = 0.3
_LONGEST_JOINED_SECONDS = 18  # every model can train on this, also after its edges have moved

Pause = tuple[float, float]


def fit_to_pauses(cues: list[Cue], recording: Clip, rate: int) -> list[Cue]:
    """Return the cues with each start and end in a nearby pause. Neighbours with no pause between them are joined.

    Raise `BadUtterance` if the recording cannot be read.
    """
    pauses = _Pauses(recording, rate, cues)
    if pauses.tell_nothing:
        return [cue for cue in cues if cue.end > cue.start]

    fitted = []
    current = cues[0]._replace(start=pauses.start_of(cues[0]))
    for before, cue in pairwise(cues):
        before = before._replace(end=current.end)  # an earlier cue that it was joined with may end later
        edges = pauses.between(before, cue)
        if edges is None and cue.end - current.start <= _LONGEST_JOINED_SECONDS:
            current = Cue(current.start, max(current.end, cue.end), join_lines([current.text, cue.text]))
            continue
        end, start = edges or [pauses.quietest_near((min(before.end, cue.end) + cue.start) / 2)] * 2
        fitted.append(current._replace(end=end))
        current = cue._replace(start=start)
    fitted.append(current._replace(end=pauses.end_of(cues[-1]._replace(end=current.end))))
    ends_before = [0.0, *(cue.end for cue in fitted[:-1])]
    starts_after = [*(cue.start for cue in fitted[1:]), math.inf]
    fitted = list(map(pauses.with_sound, fitted, ends_before, starts_after))
    return [Cue(round(start, 3), round(max(end, start + _MARGIN_SECONDS), 3), text) for start, end, text in fitted]


class _Pauses:
    """The pauses of one recording, among which the edges of its cues are placed."""

    def __init__(self, recording: Clip, rate: int, cues: list[Cue]) -> None:
        self._recording = recording
        self._rate = rate
        sounds, self._seconds = find_all_sounds(stream_audio(recording, rate), rate)
        edges = np.concatenate([[-math.inf], sounds.flatten(), [math.inf]]).reshape(-1, 2)
        self._starts, self._ends = edges[edges[:, 1] - edges[:, 0] > _SHORTEST_PAUSE_SECONDS].T
        in_a_pause = [self._is_in_a_pause(time) for cue in cues for time in (cue.start, cue.end)]
        self._are_exact = np.mean(in_a_pause) >= _SHARE_OF_EXACT_TIMES

    @property
    def tell_nothing(self) -> bool:
        """Whether the recording has no sound, or sounds from its start to its end without a break."""
        seconds_of_pauses = np.sum(self._ends.clip(0, self._seconds) - self._starts.clip(0, self._seconds))
        return len(self._starts) == 1 or seconds_of_pauses < _SHORTEST_PAUSE_SECONDS

    def start_of(self, cue: Cue) -> float:
        """Return the time at which to start a cue that has no close neighbour before it."""
        if self._is_trusted(cue.start):
            return cue.start
        pause = self._best(cue.start, cue.start, -math.inf, (cue.start + cue.end) / 2)
        return max(0.0, _inside(cue.start, pause) if pause else self.quietest_near(cue.start))

    def end_of(self, cue: Cue) -> float:
        """Return the time at which to end a cue that has no close neighbour after it."""
        end = cue.end
        if not self._is_trusted(end):
            pause = self._best(end, end, (cue.start + end) / 2, math.inf)
            end = _inside(end, pause) if pause else self.quietest_near(end)
        return min(end, self._seconds) if cue.start < self._seconds else end

    def between(self, first: Cue, second: Cue) -> tuple[float, float] | None:
        """Return the end of one cue and the start of the next, or None if no pause lies between the two."""
        gap = second.start - first.end
        if gap > _REACH_SECONDS or (gap >= 0 and self._is_trusted(first.end) and self._is_trusted(second.start)):
            end, start = self.end_of(first), self.start_of(second)
            if end <= start:
                return end, start
        earlier, later = sorted([first.end, second.start])
        pause = self._best(earlier, later, (first.start + first.end) / 2, (second.start + second.end) / 2)
        if pause is None:
            return None
        end, start = _inside(first.end, pause), _inside(second.start, pause)
        return (end, start) if end <= start else ((end + start) / 2,) * 2

    def with_sound(self, cue: Cue, earliest: float, latest: float) -> Cue:
        """Return a cue that holds some sound. A brief one may lie wholly in the pause after its word, or before it.

        It is then extended over a nearby sound, but not beyond `earliest` and `latest`, where its neighbours are.
        """
        number = np.searchsorted(self._ends, (cue.start + cue.end) / 2)
        start, end = float(self._starts[number]), float(self._ends[number])
        if cue.start < start - _TOLERANCE_SECONDS or cue.end > end + _TOLERANCE_SECONDS:
            return cue
        if start > max(earliest, cue.start - _REACH_SECONDS) and (pause := self._best(start, start, earliest, start)):
            return cue._replace(start=max(earliest, _inside(start, pause)))
        after = math.nextafter(end, math.inf)
        if end < min(latest, cue.end + _REACH_SECONDS) and (pause := self._best(end, end, after, latest)):
            return cue._replace(end=min(latest, self._seconds, _inside(end, pause)))
        return cue

    def quietest_near(self, time: float) -> float:
        """Return the quietest point close to a time."""
        start = max(0.0, time - _REACH_WITHOUT_A_PAUSE_SECONDS)
        around = structs.replace(self._recording, start=start, end=time + _REACH_WITHOUT_A_PAUSE_SECONDS)
        with suppress(BadUtterance):
            return start + quietest(read_audio(around, self._rate), self._rate) / self._rate
        return time

    def _is_in_a_pause(self, time: float) -> bool:
        """Return whether a time lies in a pause, or at its very edge."""
        return bool(self._starts[np.searchsorted(self._ends, time - _TOLERANCE_SECONDS)] <= time + _TOLERANCE_SECONDS)

    def _is_trusted(self, time: float) -> bool:
        """Return whether a time can stay as it is. In a loosely timed file, its pause may be one within a sentence."""
        return bool(self._are_exact) and self._is_in_a_pause(time)

    def _best(self, earlier: float, later: float, after: float, before: float) -> Pause | None:
        """Return the best pause near two times that reaches into the range from `after` to `before`, or None."""
        first = np.searchsorted(self._ends, max(earlier - _REACH_SECONDS, after))
        last = np.searchsorted(self._starts, min(later + _REACH_SECONDS, before))
        starts, ends = self._starts[first:last], self._ends[first:last]
        if len(starts) == 0:
            return None
        distances = np.maximum(starts - later, earlier - ends).clip(min=0)
        best = np.argmax(np.minimum(ends - starts, _AMPLE_PAUSE_SECONDS) - _COST_OF_DISTANCE * distances)
        return float(starts[best]), float(ends[best])


def _inside(time: float, pause: Pause) -> float:
    """Return the point of a pause that is nearest to a time, but not at its very edge."""
    start, end = pause
    margin = min(_MARGIN_SECONDS, (end - start) / 2)
    return min(max(time, start + margin), end - margin)
