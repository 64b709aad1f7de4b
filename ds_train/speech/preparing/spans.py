"""Turns the aligned pieces of a long recording into spans to train on.

A cut between two pieces is kept only if the hypotheses confirm which words lie on each side. Pieces with no such cut
between them form a passage, which is accepted or rejected whole. Accepted passages are then joined into spans.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ds_train.metrics.alignment import join_pieces
from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.alignment import Match, align, gain
from ds_train.speech.preparing.matching import Transcript, letters_of, longest_gap, similarity, without_loops
from ds_train.speech.preparing.pieces import Piece
from ds_train.speech.preparing.verdicts import Verdict

_SHIFTS_TRIED = (-3, -2, -1, 1, 2, 3)  # tokens
_CLEAR_MARGIN = 1.5  # by which a cut must gain more than any shifted one
_GAIN_OF_A_FULL_STOP = 1.5  # people pause between sentences
_LEAST_SIMILARITY = 0.4
_LEAST_SIMILARITY_AT_AN_EDGE = 0.5
_TOKENS_IN_A_GAP = 2.5  # a longer stretch that only the text or only the hypothesis has is no slip of the model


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
        if longest_gap(text, heard) >= _TOKENS_IN_A_GAP * self._transcript.token_length:
            return verdicts.PARTLY_WRONG_TEXT
        starts_clearly = self._continues(passage.first) or self._has_clear_edge(passage.first, at_the_end=False)
        ends_clearly = self._continues(passage.stop) or self._has_clear_edge(passage.stop - 1, at_the_end=True)
        if not (starts_clearly and ends_clearly) or self._seconds(passage) > self._longest:
            return verdicts.UNCLEAR_CUT
        return ""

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
        return gain_at(before.stop) - max(map(gain_at, others)) >= _CLEAR_MARGIN

    def _has_clear_edge(self, piece: int, *, at_the_end: bool) -> bool:
        """Return whether a piece's text surely starts or ends where it was matched, though no neighbour confirms it."""
        first, stop = self._matches[piece]
        transcript, heard = self._transcript, self._heard[piece]
        size = max(2, round(1.5 * transcript.token_length))
        edge = slice(-size, None) if at_the_end else slice(size)
        agreement = similarity(transcript.letters_between(first, stop)[edge], heard[edge])
        return agreement >= _LEAST_SIMILARITY_AT_AN_EDGE

    def _joined(self, passages: list[_Passage]) -> Iterator[_Passage]:
        """Yield the passages, with neighbours that are both accepted joined into spans."""
        run: list[_Passage] = []
        for passage in passages:
            if run and (passage.reason or not self._continues(passage.first)):
                yield from self._cut_at_longest_pauses(run)
                run = []
            if passage.reason:
                yield passage
            else:
                run.append(passage)
        yield from self._cut_at_longest_pauses(run)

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
