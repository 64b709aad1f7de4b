"""Asks the model about clips, in batches that the ranks share and the journal records."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.seeds import derive_seed, seed_all
from ds_train.metrics.alignment import join_pieces
from ds_train.model.memory import in_halves_if_needed
from ds_train.speech.audio.activity import is_steady
from ds_train.speech.audio.clips import BadUtterance, Clip, file_of
from ds_train.speech.audio.reading import change_speed, read_audio
from ds_train.speech.preparing.journal import Journal
from ds_train.speech.preparing.pieces import Piece, cut_at_pauses
from ds_train.speech.scoring.decoding import Hints, TextWeigher, TimedTranscriber, Transcriber

_LONGEST_SPAN_SECONDS = 20.0  # FunASR's recipes leave out longer utterances by default


class Question(NamedTuple):
    """A clip to ask the model about, with hints on how to transcribe it, and a text to weigh."""

    clip: Clip
    hints: Hints
    text: str = ""


@dataclass(frozen=True)
class Listener:
    """A model, with the journal of its answers. All ranks must call each method, with the same arguments.

    For a clip that cannot be read, the answer is a `BadUtterance`.
    """

    transcriber: Transcriber
    identity: object  # changes with the model's weights and settings
    window_seconds: float  # the most that the model should hear at once
    journal: Journal

    @property
    def longest_seconds(self) -> float:
        """The length of the longest clip that the model trains on."""
        if isinstance(self.transcriber, TimedTranscriber):
            return self.transcriber.window_samples / self.transcriber.rate
        return _LONGEST_SPAN_SECONDS

    @property
    def span_seconds(self) -> float:
        """The length of the longest span to cut. It suits other models too."""
        return min(self.longest_seconds, _LONGEST_SPAN_SECONDS)

    @property
    def weighs_texts(self) -> bool:
        """Whether `weigh` can be used."""
        return isinstance(self.transcriber, TextWeigher)

    def cut(self, recordings: Sequence[Clip]) -> list[list[Piece] | BadUtterance]:
        """Return the pieces of each recording."""
        rate, longest = self.transcriber.rate, min(self.window_seconds, self.span_seconds)

        def work(batch: list[Clip]) -> list[Any]:
            try:
                return [cut_at_pauses(batch[0], rate, longest)]
            except BadUtterance as error:
                return [error]

        found = self.journal.run("finding pauses", recordings, lambda clip: (_state(clip), rate, longest), work, 1)
        return [each if isinstance(each, BadUtterance) else [Piece(*piece) for piece in each] for each in found]

    def transcribe(self, questions: Sequence[Question], speed: float = 1) -> list[str | BadUtterance | None]:
        """Return each clip's hypothesis when it is played at this speed, or None for silence and steady noise."""
        transcriber, rate = self.transcriber, self.transcriber.rate

        def answer(clips: list[np.ndarray], asked: list[Question]) -> list[str | None]:
            sounding = {number: each for number, each in enumerate(clips) if not is_steady(each, rate)}
            played = [change_speed(samples, rate, speed) for samples in sounding.values()]
            heard = in_halves_if_needed(lambda some: transcriber.transcribe_samples(some, asked[0].hints), played)
            texts = dict(zip(sounding, heard, strict=True))
            return [join_pieces([texts[number]]) if number in texts else None for number in range(len(clips))]

        return self._ask("transcribing" if speed == 1 else f"transcribing at {speed:.0%} speed", questions, answer)

    def weigh(self, questions: Sequence[Question]) -> list[float | BadUtterance]:
        """Return the model's evidence for each question's text."""

        def answer(clips: list[np.ndarray], asked: list[Question]) -> list[float]:
            assert isinstance(self.transcriber, TextWeigher)
            return self.transcriber.evidence_for(clips, [each.text for each in asked], asked[0].hints.language)

        return self._ask("checking texts against the audio", questions, answer)

    def _ask(self, title: str, questions: Sequence[Question], answer: Callable[..., Sequence[Any]]) -> list[Any]:
        """Return the answer to each question. `answer` gets the samples and the questions that have the same hints."""

        def describe(question: Question) -> object:
            return self.identity, _state(question.clip), question.hints, question.text

        return self.journal.run(title, questions, describe, partial(self._answers, answer), self.transcriber.batch_size)

    def _answers(self, answer: Callable[..., Sequence[Any]], batch: list[Question]) -> list[Any]:
        """Read a batch's audio, and return the answers in the batch's order."""
        seed_all(derive_seed("prepare", batch[0].clip.start), self.transcriber.device)  # a frontend may dither
        answers: dict[Question, Any] = {}
        samples = {}
        for question in batch:
            try:
                samples[question] = read_audio(question.clip, self.transcriber.rate)
            except BadUtterance as error:
                answers[question] = error
        for hints in dict.fromkeys(question.hints for question in samples):
            asked = [question for question in samples if question.hints == hints]
            answers.update(zip(asked, answer([samples[question] for question in asked], asked), strict=True))
        return [answers[question] for question in batch]


def _state(clip: Clip) -> object:
    """Return the clip with its file's size and time, which change when the file does."""
    with suppress(OSError, ValueError):
        stat = os.stat(file_of(clip.path))  # noqa: PTH116
        return clip, stat.st_size, stat.st_mtime_ns
    return clip
