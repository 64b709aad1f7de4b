"""Gives each piece of a recording its words of the transcript, by comparing them with the piece's hypothesis.

It is a beam search over the pieces, so its time grows in step with the recording's length. A piece may get no words,
and words may belong to no piece. The model needs no timestamps.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from ds_train.speech.preparing.matching import Transcript

_CREDIT_OF_A_LETTER = 0.7  # an edit costs 1, so unrelated texts gain nothing by being paired
_COST_OF_DISTANCE = 0.5  # times the logarithm of the letters skipped; a longer search finds more matches by chance
_LENGTH_RATIOS = (0.4, 2.0)  # of a piece's text to its hypothesis
_SLACK_TOKENS = 3
_BEAM = 8
_REGIONS = 6  # the best paths that end elsewhere in the text are kept too, in case the leader has jumped wrongly
_REGION_LETTERS = 60
_HOPELESS = 150  # a path that is this far behind is dropped
_SEARCHED_LETTERS = (2_000, 200_000)  # ahead of the paths; the search widens while no piece matches
_CLEAR_GAIN = 0.35  # for each letter of a hypothesis


class Match(NamedTuple):
    """The tokens of the transcript that a piece holds. It holds none if `first` equals `stop`."""

    first: int
    stop: int


class _Path(NamedTuple):
    """One way to align the pieces so far, as its score, its last match, and the path before that."""

    score: float
    match: Match
    before: "_Path | None"


def gain(hypothesis: str, text: str) -> float:
    """Return how well a hypothesis and a text agree, both as letters. Longer agreement gains more."""
    return _CREDIT_OF_A_LETTER * (len(hypothesis) + len(text)) / 2 - Levenshtein.distance(hypothesis, text)


def align(hypotheses: Sequence[str], transcript: Transcript) -> list[Match]:
    """Return the match of each hypothesis, given as its letters. The matches are in order, and do not overlap."""
    beam = [_Path(0.0, Match(0, 0), None)]
    reach = _SEARCHED_LETTERS[0]
    for hypothesis in hypotheses:
        best_score = beam[0].score
        beam = _pruned(_extensions(beam, hypothesis, transcript, reach), transcript)
        if beam[0].score - best_score > max(_CLEAR_GAIN * len(hypothesis), transcript.token_length):
            reach = _SEARCHED_LETTERS[0]
        elif hypothesis:
            reach = min(4 * reach, _SEARCHED_LETTERS[1])

    path: _Path | None = max(beam, key=lambda each: each.score - _cost_of_skip(each, len(transcript), transcript))
    matches = []
    while path and path.before:
        matches.append(path.match)
        path = path.before
    return matches[::-1]


def _extensions(beam: list[_Path], hypothesis: str, transcript: Transcript, reach: int) -> Iterator[_Path]:
    """Yield the ways in which the paths can take one more piece."""
    for path in beam:
        first, stop = path.match
        # Speech that the transcript lacks costs the same however long it goes on.
        cost = transcript.token_length if hypothesis and first < stop else 0
        yield _Path(path.score - cost, Match(stop, stop), path)
    if not hypothesis:
        return

    offsets = transcript.offsets
    shortest, longest = (ratio * len(hypothesis) for ratio in _LENGTH_RATIOS)
    for first in _possible_starts(beam, hypothesis, transcript, reach):
        reaching = (path for path in beam if path.match.stop <= first)
        score, path = max(
            ((path.score - _cost_of_skip(path, first, transcript), path) for path in reaching), key=lambda pair: pair[0]
        )
        nearest = max(first + 1, bisect_left(offsets, offsets[first] + shortest))
        farthest = min(len(transcript), bisect_left(offsets, offsets[first] + longest) + _SLACK_TOKENS)
        for stop in range(min(nearest, farthest), farthest + 1):
            yield _Path(score + gain(hypothesis, transcript.letters_between(first, stop)), Match(first, stop), path)


def _possible_starts(beam: list[_Path], hypothesis: str, transcript: Transcript, reach: int) -> list[int]:
    """Return the tokens at which a piece may start: where a path ends, or where the text ahead resembles it most."""
    ends = {path.match.stop for path in beam}
    starts = set(ends)
    leader = transcript.offsets[beam[0].match.stop]
    searched = (
        (leader, leader + 4 * len(hypothesis) + _REGION_LETTERS),
        (transcript.offsets[min(ends)], leader + reach),
    )
    for begin, end in searched:
        if found := fuzz.partial_ratio_alignment(hypothesis, transcript.letters[begin:end]):
            token = bisect_left(transcript.offsets, begin + found.dest_start)
            starts.update(range(max(min(ends), token - _SLACK_TOKENS), token + _SLACK_TOKENS + 1))
    return sorted(start for start in starts if start < len(transcript))


def _cost_of_skip(path: _Path, token: int, transcript: Transcript) -> float:
    """Return the cost of leaving the text between a path's end and a later token unread."""
    letters = transcript.offsets[token] - transcript.offsets[path.match.stop]
    return transcript.token_length + _COST_OF_DISTANCE * math.log(letters) if letters else 0.0


def _pruned(paths: Iterator[_Path], transcript: Transcript) -> list[_Path]:
    """Return the paths that are worth going on with, the best first."""
    by_end: dict[int, _Path] = {}
    for path in paths:
        if path.match.stop not in by_end or path.score > by_end[path.match.stop].score:
            by_end[path.match.stop] = path
    ranked = sorted(by_end.values(), key=lambda path: -path.score)
    kept = ranked[:_BEAM]
    # Only a path that is further back in the text can do something that a better one cannot.
    earliest = min(transcript.offsets[path.match.stop] for path in kept)
    for path in ranked[_BEAM:]:
        offset = transcript.offsets[path.match.stop]
        if offset < earliest - _REGION_LETTERS and path.score > ranked[0].score - _HOPELESS:
            kept.append(path)
            earliest = offset
    return kept[: _BEAM + _REGIONS]
