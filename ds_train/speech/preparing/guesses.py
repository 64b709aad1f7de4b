"""Judges whether a hypothesis for audio without text is good enough to be its label.

A model that is sure of the words hears the same ones when the clip is played a little slower. That test needs no
confidence from the model, so it serves every kind. A model that can weigh a text must also find it in the audio.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.listening import Listener, Question
from ds_train.speech.preparing.matching import Transcript, letters_of, similarity, without_loops
from ds_train.speech.preparing.verdicts import Verdict

_SLOWER, _FASTER = 0.92, 1.08
_LEAST_AGREEMENT = 0.8
_TOKENS_BY_CHANCE = 4  # a model may make up this many from noise, and the same ones twice
_LEAST_EVIDENCE = 2.0  # in nats for each token; what the model writes for noise, it would write for silence too


class Guess(NamedTuple):
    """A clip with the model's hypothesis as the question's text."""

    question: Question
    seconds: float


def judge_guesses(guesses: Sequence[Guess], listener: Listener) -> list[Verdict]:
    """Return a verdict on each hypothesis. All ranks must call it."""
    faults = [_plain_fault_of(guess) for guess in guesses]
    scores = {number: 1.0 for number, fault in enumerate(faults) if not fault}

    def compare(numbers: list[int], speed: float) -> None:
        """Lower the scores of these guesses to how well they agree with a hypothesis at another speed."""
        others = listener.transcribe([guesses[number].question._replace(text="") for number in numbers], speed)
        for number, other in zip(numbers, others, strict=True):
            heard = letters_of(other) if isinstance(other, str) else ""
            agreement = similarity(letters_of(guesses[number].question.text), heard)
            scores[number] = min(scores[number], verdicts.score(agreement, _LEAST_AGREEMENT))

    compare(list(scores), _SLOWER)
    passed = [number for number, score in scores.items() if score >= verdicts.LIMIT]
    if listener.weighs_texts:
        for number, evidence in zip(passed, listener.weigh([guesses[each].question for each in passed]), strict=True):
            if not (isinstance(evidence, float) and evidence >= _LEAST_EVIDENCE):
                faults[number] = verdicts.NO_SPEECH
                del scores[number]
    else:
        compare([each for each in passed if len(Transcript(guesses[each].question.text)) <= _TOKENS_BY_CHANCE], _FASTER)

    found = []
    for number, (guess, fault) in enumerate(zip(guesses, faults, strict=True)):
        score = scores.get(number, 0.0)
        reason = fault or (verdicts.DOUBTFUL if score < verdicts.LIMIT else "")
        found.append(verdicts.judged(score, reason, guess.question.text))
    return found


def _plain_fault_of(guess: Guess) -> str:
    """Return the reason to reject a hypothesis that is empty or a loop, or ""."""
    letters = letters_of(guess.question.text)
    if not letters:
        return verdicts.NO_SPEECH
    return verdicts.LOOP if without_loops(letters, guess.seconds) != letters else ""
