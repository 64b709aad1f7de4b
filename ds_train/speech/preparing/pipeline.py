"""Takes each item of a corpus through the steps that it needs.

1. Audio that is too long for the model to hear at once is cut into pieces at its pauses.
2. Every clip and piece is transcribed.
3. A long recording's transcript is aligned with its pieces, a clip's label is judged, and a hypothesis for audio
   without text becomes its label if the model is sure of it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import regex
from msgspec import structs

from ds_train.metrics.alignment import join_pieces
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import FRAMES_PER_SECOND, count_frames
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.measuring import UNREADABLE
from ds_train.speech.corpus.rows.utterances import count_words
from ds_train.speech.corpus.source import Utterance
from ds_train.speech.corpus.text_files import join_lines
from ds_train.speech.corpus.writing import LABELLED_BY_A_MODEL
from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.guesses import Guess, judge_guesses
from ds_train.speech.preparing.labels import Labelled, can_judge, judge_labels, typical_cer
from ds_train.speech.preparing.listening import Listener, Question
from ds_train.speech.preparing.pieces import Piece
from ds_train.speech.preparing.spans import spans_of
from ds_train.speech.preparing.verdicts import Verdict
from ds_train.speech.scoring.decoding import Hints

_NOT_SPOKEN = regex.compile(
    r"""
    [^\S\n]*
    (?: \[ [^\[\]]{0,200} \]                                               # a note such as [music]
      | <\| [^|<>]* \|>                                                    # a model's tag
      | \(? \b \d\d?:\d\d:\d\d \b (?:[.,]\d+)? \)?                         # a time such as 00:01:02
      | (?<= ^ | \p{STerm}\W{0,3} ) [(（] [^()（）\p{STerm}]{1,30} [)）]      # a note between two sentences
      | [(（] (?i: laugh|applau|music|inaudible|crosstalk|cough|笑|掌声 ) [^()（）]{0,30} [)）]
    )
    """,
    regex.VERBOSE,
)
_CHARACTERS_IN_A_TITLE = 100  # a title may have digits, even if the text spells its numbers out


class Line(NamedTuple):
    """An utterance of the prepared corpus, with its verdict. `problem` says why a file could not be used at all."""

    utterance: Utterance
    verdict: Verdict
    problem: str = ""

    @property
    def seconds(self) -> float:
        """The length of the line's audio in seconds, or 0 if that is not known."""
        return (self.utterance.frames or 0) / FRAMES_PER_SECOND


class Prepared(NamedTuple):
    """The kept and the rejected lines in the corpus's order, and how well the model hears its labelled clips."""

    lines: list[Line]
    typical_cer: float | None  # None without labelled clips
    share_aligned: float | None  # of the text of long recordings; None without any

    @property
    def judged_labels(self) -> bool:
        """Whether the model was good enough to judge the labels of clips."""
        return can_judge(self.typical_cer)


@dataclass
class _Item:
    """An utterance of the source, on its way through the steps."""

    utterance: Utterance
    pieces: list[Piece] | None = None  # None if the model hears it whole
    hypotheses: list[str | None] = field(default_factory=list)  # one for each question; None for silence
    problem: str = ""
    lines: list[Line] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The item's length in seconds. It is infinite if the audio is too long or too damaged to be measured."""
        return math.inf if self.utterance.frames is None else self.utterance.frames / FRAMES_PER_SECOND

    @cached_property
    def hints(self) -> Hints:
        """The hints for transcribing the item. If its text has no digits, the model must spell numbers out too."""
        text = _NOT_SPOKEN.sub("", self.utterance.text).strip()
        body = text[_CHARACTERS_IN_A_TITLE:] if len(text) > 3 * _CHARACTERS_IN_A_TITLE else text
        has_no_digits = bool(text) and not regex.search(r"\d", body)
        return Hints(languages.stated_in(self.utterance.fields), ends_loops=True, spells_numbers=has_no_digits)

    def question(self, clip: Clip, text: str = "") -> Question:
        """Return a question about a part of this item's audio."""
        return Question(clip, self.hints, text)

    def clips(self) -> list[Clip]:
        """Return the clips that the model hears: one for each piece, or the whole."""
        clip = self.utterance.clip
        if self.pieces is None:
            return [clip]
        return [structs.replace(clip, start=piece.start, end=piece.end) for piece in self.pieces]

    def add_part(self, start: float, end: float, text: str, verdict: Verdict) -> None:
        """Add a line for a span of this item. Its key is the item's, with the line's number."""
        key = f"{self.utterance.key}_{len(self.lines) + 1:04}"
        clip = structs.replace(self.utterance.clip, start=start, end=end)
        part = Utterance(key, clip, text, count_frames(end - start), count_words(text), self.utterance.fields)
        self.lines.append(Line(part, verdict))


def prepare(index: ManifestIndex, listener: Listener) -> Prepared:
    """Cut, transcribe and judge a corpus. All ranks must call it, and all get the result."""
    items = [_Item(_utterance_at(index, row)) for row in range(len(index))]
    _cut([item for item in items if item.seconds > min(listener.window_seconds, listener.longest_seconds)], listener)
    _transcribe([item for item in items if not item.problem], listener)

    long, labelled, unlabelled = [], [], []
    for item in items:
        if item.problem:
            item.lines.append(Line(item.utterance, Verdict(0.0, verdicts.UNREADABLE, ""), item.problem))
        elif not item.hypotheses:
            item.lines.append(Line(item.utterance, Verdict(0.0, verdicts.NO_SPEECH, "")))
        elif not item.utterance.text.strip():
            unlabelled.append(item)
        elif item.seconds > listener.longest_seconds:
            long.append(item)
        else:
            labelled.append(item)

    share_aligned = _align(long, listener)
    cer = _judge(labelled, listener)
    _label(unlabelled, listener)
    return Prepared([*(line for item in items for line in item.lines), *_dropped_lines(index)], cer, share_aligned)


def _utterance_at(index: ManifestIndex, row: int) -> Utterance:
    """Return a row's utterance with its path resolved and its measured length. Its text is empty if none is needed."""
    utterance, frames = index[row], int(index.source_len[row])
    text = utterance.text if index.options.needs_text else ""
    return structs.replace(utterance, clip=index.clip(row), text=text, frames=None if frames == UNREADABLE else frames)


def _cut(items: Sequence[_Item], listener: Listener) -> None:
    """Give each item its pieces."""
    for item, pieces in zip(items, listener.cut([item.utterance.clip for item in items]), strict=True):
        if isinstance(pieces, BadUtterance):
            item.problem = str(pieces)
        else:
            item.pieces = pieces


def _transcribe(items: Sequence[_Item], listener: Listener) -> None:
    """Give each item its hypotheses."""
    asked = [(item, item.question(clip)) for item in items for clip in item.clips()]
    for (item, _), answer in zip(asked, listener.transcribe([question for _, question in asked]), strict=True):
        if isinstance(answer, BadUtterance):
            item.problem = str(answer)
        else:
            item.hypotheses.append(answer)


def _align(items: Sequence[_Item], listener: Listener) -> float | None:
    """Give long recordings a line for each span. Return the share of their text that is kept, or None for no items."""
    for item in items:
        assert item.pieces is not None
        text = _NOT_SPOKEN.sub("", item.utterance.text)
        for span in spans_of(item.pieces, [each or "" for each in item.hypotheses], text, listener.span_seconds):
            item.add_part(*span)
    lines = [line for item in items for line in item.lines]
    kept = sum(len(line.utterance.text) for line in lines if not line.verdict.reason)
    return kept / max(1, sum(len(line.utterance.text) for line in lines)) if items else None


def _judge(items: Sequence[_Item], listener: Listener) -> float | None:
    """Give labelled clips their lines. Return the model's CER on the typical one."""
    clips = []
    for item in items:
        if "\n" in item.utterance.text:
            text = join_lines(item.utterance.text.split("\n"))
            item.utterance = structs.replace(item.utterance, text=text, text_length=count_words(text))
        heard = [text for text in item.hypotheses if text is not None]
        question = item.question(item.utterance.clip, item.utterance.text)
        clips.append(Labelled(question, item.seconds, join_pieces(heard) if heard else None))
    cer = typical_cer(clips)
    found = judge_labels(clips, listener, trusts_the_model=can_judge(cer))
    for item, verdict in zip(items, found, strict=True):
        item.lines.append(Line(item.utterance, verdict))
    return cer


def _label(items: Sequence[_Item], listener: Listener) -> None:
    """Give audio without text a line for each piece, with the model's hypothesis as its text."""
    guesses = [
        (item, Guess(item.question(clip, text or ""), item.seconds if clip.end is None else clip.end - clip.start))
        for item in items
        for clip, text in zip(item.clips(), item.hypotheses, strict=True)
    ]
    for (item, guess), verdict in zip(guesses, judge_guesses([each for _, each in guesses], listener), strict=True):
        clip, _, text = guess.question
        item.utterance = structs.replace(item.utterance, fields=item.utterance.fields | LABELLED_BY_A_MODEL)
        if item.pieces is None:
            item.lines.append(Line(structs.replace(item.utterance, text=text, text_length=count_words(text)), verdict))
        else:
            assert clip.end is not None
            item.add_part(clip.start, clip.end, text, verdict)


def _dropped_lines(index: ManifestIndex) -> Iterator[Line]:
    """Yield a rejected line for each entry of the source that gave no utterance, such as broken subtitles."""
    for key, file, line, reason in index.dropped():
        place = f"{file}, line {line}" if line else file
        utterance = Utterance(key, Clip(file), "", None, 0, {})
        yield Line(utterance, Verdict(0.0, verdicts.UNREADABLE, ""), f"{place}: {reason}")
