"""Turns the aligned pieces of a long recording into spans to train on.

A cut between two pieces is kept only if the hypotheses confirm which words lie on each side. Pieces with no such cut
between them form a passage, which is accepted or rejected whole. Accepted passages are then joined into spans.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from ds_train.metrics.alignment import join_pieces
from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.alignment import Match, align, gain
from ds_train.speech.preparing.matching import Transcript, letters_of, longest_gap, similarity, without_loops
from ds_train.speech.preparing.pieces import Piece
from ds_train.speech.preparing.verdicts import Verdict

_LEAST_SIMILARITY = 0.3
_LEAST_SIMILARITY_BESIDE_A_GAP = 0.45  # there, a piece can choose among many texts
_SHIFTS_TRIED = (-3, -2, -1, 1, 2, 3)  # tokens
_TOKENS_GIVEN_UP = 10  # at most, so that a span starts or ends with a sentence
_GAIN_OF_A_FULL_STOP = 1.5  # people pause between sentences
# These are multiplied by the mean length of a token, so that they suit words and Chinese characters alike.
_CLEAR_MARGIN = 0.4  # a cut must gain this, and 1, more than any shifted one
_MARGIN_BESIDE_A_GAP = 0.15  # there, only one side of a cut has a say
_EDGE = 1.5  # the letters at an edge that are compared
_LONGEST_GAP = 2.5  # a longer stretch that only the text or only the hypothesis has is no slip of the model
_GAIN_BY_CHANCE = 2


class Span(NamedTuple):
    """A part of a recording with its text. Text that nobody speaks takes no time."""

    start: float
    end: float
    text: str
    verdict: Verdict


class _Passage(NamedTuple):
    """The pieces from `first` up to `stop`. `reason` says why they are rejected, and is empty if they are not."""

    first: int
    stop: int
    reason: str = ""


def spans_of(pieces: Sequence[Piece], hypotheses: Sequence[str], text: str, longest: float) -> list[Span]:
    """Return the kept and the rejected spans of a recording in order. Together they hold all of its transcript."""
    return list(_Aligned(pieces, hypotheses, Transcript(text), longest).spans())


class _Aligned:
    """A recording's pieces, each with its hypothesis and its match in the transcript."""

    def __init__(
        self, pieces: Sequence[Piece], hypotheses: Sequence[str], transcript: Transcript, longest: float
    ) -> None:
        self._pieces = pieces
        self._hypotheses = hypotheses
        self._transcript = transcript
        self._longest = longest
        self._heard = [
            without_loops(letters_of(text), piece.end - piece.start)
            for piece, text in zip(pieces, hypotheses, strict=True)
        ]
        self._matches = align(self._heard, transcript)

    def spans(self) -> Iterator[Span]:
        """Yield the spans, and between them any text that was not found in the audio."""
        token, time = 0, 0.0
        for passage in self._joined(list(self._passages())):
            first, stop = self._tokens(passage)
            if first > token:
                yield self._unspoken(token, first, time)
            token, time = stop, self._pieces[passage.stop - 1].end
            hypothesis = join_pieces(self._hypotheses[passage.first : passage.stop])
            score = verdicts.score(similarity(*self._letters(passage)), _LEAST_SIMILARITY)
            verdict = verdicts.judged(score, passage.reason, hypothesis)
            yield Span(self._pieces[passage.first].start, time, self._transcript.text_between(first, stop), verdict)
        if token < len(self._transcript):
            yield self._unspoken(token, len(self._transcript), time)

    def _passages(self) -> Iterator[_Passage]:
        """Yield the runs of pieces that have no confirmed cut within them, each with its verdict."""
        count = len(self._pieces)
        cuts = [cut for cut in range(1, count) if not self._continues(cut) or self._is_confirmed(cut)]
        for first, stop in pairwise([0, *cuts, count] if count else []):
            yield _Passage(first, stop, self._fault_of(_Passage(first, stop)))

    def _fault_of(self, passage: _Passage) -> str:
        """Return why a passage cannot be trained on, or ""."""
        text, heard = self._letters(passage)
        if not text:
            return verdicts.NOT_IN_THE_TRANSCRIPT if heard else verdicts.NO_SPEECH
        if similarity(text, heard) < _LEAST_SIMILARITY:
            return verdicts.WRONG_TEXT
        if longest_gap(text, heard) >= _LONGEST_GAP * self._transcript.token_length:
            return verdicts.PARTLY_WRONG_TEXT
        return verdicts.UNCLEAR_CUT if self._seconds(passage) > self._longest else ""

    def _continues(self, cut: int) -> bool:
        """Return whether the pieces on both sides of a cut have text, with none left out between them."""
        if not 0 < cut < len(self._pieces):
            return False
        before, after = self._matches[cut - 1 : cut + 1]
        return before.first < before.stop == after.first < after.stop

    def _is_confirmed(self, cut: int) -> bool:
        """Return whether moving any words across a cut would clearly fit the two hypotheses worse."""
        before, after = self._matches[cut - 1 : cut + 1]
        letters = self._transcript.letters_between

        def gain_at(token: int) -> float:
            first_half = gain(self._heard[cut - 1], letters(before.first, token))
            second_half = gain(self._heard[cut], letters(token, after.stop))
            return first_half + second_half + _GAIN_OF_A_FULL_STOP * self._transcript.ends_a_sentence(token)

        others = [before.stop + shift for shift in _SHIFTS_TRIED if before.first <= before.stop + shift <= after.stop]
        margin = gain_at(before.stop) - max(map(gain_at, others))
        return margin >= 1 + _CLEAR_MARGIN * self._transcript.token_length

    def _has_clear_edge(self, passage: _Passage, *, at_the_end: bool) -> bool:
        """Return whether a passage's text surely starts or ends with its audio, with no neighbour to vouch for it."""
        text, heard = self._letters(passage)
        is_beside_a_gap = not self._continues(passage.stop if at_the_end else passage.first)
        if is_beside_a_gap and not self._stands_alone(passage, at_the_end=at_the_end):
            return False
        size = max(2, round(_EDGE * self._transcript.token_length))
        edge = slice(-size, None) if at_the_end else slice(size)
        return similarity(text[edge], heard[edge]) >= _LEAST_SIMILARITY

    def _stands_alone(self, passage: _Passage, *, at_the_end: bool) -> bool:
        """Return whether a passage's hypothesis fits its text well, and better than with one edge of that moved."""
        transcript = self._transcript
        (text, heard), (first, stop) = self._letters(passage), self._tokens(passage)
        shifted = [(first, stop + shift) if at_the_end else (first + shift, stop) for shift in _SHIFTS_TRIED]
        others = [transcript.letters_between(a, b) for a, b in shifted if 0 <= a <= b <= len(transcript)]
        margin = gain(heard, text) - max(gain(heard, other) for other in others)
        is_clear = margin >= _MARGIN_BESIDE_A_GAP * transcript.token_length
        return is_clear and similarity(text, heard) >= _LEAST_SIMILARITY_BESIDE_A_GAP

    def _joined(self, passages: list[_Passage]) -> Iterator[_Passage]:
        """Yield the passages, with neighbours that are both accepted joined into spans."""
        run: list[_Passage] = []
        for passage in passages:
            if run and (passage.reason or not self._continues(passage.first)):
                yield from self._spans_of_run(run)
                run = []
            if passage.reason:
                yield passage
            else:
                run.append(passage)
        yield from self._spans_of_run(run)

    def _spans_of_run(self, run: list[_Passage]) -> Iterator[_Passage]:
        """Yield the spans of a run of accepted passages. Those at its ends are rejected until it has clear edges."""
        first, stop = 0, len(run)
        while first < stop and not self._has_clear_edge(run[first], at_the_end=False):
            first += 1
        while first < stop and not self._has_clear_edge(run[stop - 1], at_the_end=True):
            stop -= 1
        first += self._passages_to_a_full_stop([self._tokens(passage).first for passage in run[first:stop]])
        stop -= self._passages_to_a_full_stop([self._tokens(passage).stop for passage in reversed(run[first:stop])])
        total_gain = sum(gain(*self._letters(passage)) for passage in run[first:stop])
        if total_gain < _GAIN_BY_CHANCE * self._transcript.token_length:
            stop = first
        yield from (passage._replace(reason=verdicts.UNCLEAR_CUT) for passage in run[:first])
        yield from self._cut_at_longest_pauses(run[first:stop])
        yield from (passage._replace(reason=verdicts.UNCLEAR_CUT) for passage in run[stop:])

    def _passages_to_a_full_stop(self, edges: list[int]) -> int:
        """Return how many passages to give up to reach the edge of a sentence, or 0 if none is near."""
        near = takewhile(lambda token: abs(token - edges[0]) <= _TOKENS_GIVEN_UP, edges)
        return next((count for count, token in enumerate(near) if self._transcript.ends_a_sentence(token)), 0)

    def _cut_at_longest_pauses(self, run: list[_Passage]) -> Iterator[_Passage]:
        """Yield a run of passages as spans. They are joined over the shortest pauses first, while they fit."""
        by_first = {passage.first: passage for passage in run}
        by_stop = {passage.stop: passage for passage in run}
        for cut in sorted((passage.first for passage in run[1:]), key=self._strength_of_cut):
            joined = _Passage(by_stop[cut].first, by_first[cut].stop)
            if self._seconds(joined) <= self._longest:
                del by_stop[cut], by_first[cut]
                by_first[joined.first] = by_stop[joined.stop] = joined
        yield from sorted(by_first.values())

    def _strength_of_cut(self, cut: int) -> tuple[bool, float]:
        """Return a sort key that is higher at the end of a sentence, and then for a longer pause."""
        return self._transcript.ends_a_sentence(self._matches[cut].first), self._pieces[cut].pause_before

    def _unspoken(self, first: int, stop: int, time: float) -> Span:
        """Return the rejected span of tokens that no piece holds."""
        return Span(time, time, self._transcript.text_between(first, stop), Verdict(0.0, verdicts.NOT_SPOKEN, ""))

    def _tokens(self, passage: _Passage) -> Match:
        return Match(self._matches[passage.first].first, self._matches[passage.stop - 1].stop)

    def _letters(self, passage: _Passage) -> tuple[str, str]:
        """Return the letters of a passage's text, and those of its hypotheses."""
        heard = "".join(self._heard[passage.first : passage.stop])
        return self._transcript.letters_between(*self._tokens(passage)), heard

    def _seconds(self, passage: _Passage) -> float:
        return self._pieces[passage.stop - 1].end - self._pieces[passage.first].start
