"""Judges whether the label of a clip is what is said in it.

Speech that is merely hard is what tuning needs most. So a label is rejected only if it is no closer to the hypothesis
than another clip's label would be, or if it clearly has a part too many or too few.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.listening import Listener, Question
from ds_train.speech.preparing.matching import Transcript, letters_of, longest_gap, similarity, without_loops
from ds_train.speech.preparing.verdicts import Verdict

HIGHEST_USEFUL_CER = 60  # in percent, on the typical clip

_QUANTILE_OF_CHANCE = 0.97
_LIMITS_OF_SIMILARITY = (0.3, 0.6)
_SIMILARITY_THAT_NEEDS_NO_EVIDENCE = 0.45
_LEAST_EVIDENCE = 0.6  # in nats for each token; another clip's label has about -0.5, and a right one about 4
_RANGE_OF_EVIDENCE = {"lowest": -2.0, "highest": 10.0}
_TOKENS_IN_A_GAP = 2.5
_SHARE_OF_A_GAP = 0.35
_AGREEMENT_OUTSIDE_A_GAP = 80  # in percent


class Labelled(NamedTuple):
    """A clip with its label as the question's text, and what the model heard in it: None for silence."""

    question: Question
    seconds: float
    hypothesis: str | None


def typical_cer(clips: Sequence[Labelled]) -> float | None:
    """Return the median of the clips' character error rates in percent, or None if no clip has sound and words."""
    pairs = [
        (letters_of(clip.question.text), letters_of(clip.hypothesis)) for clip in clips if clip.hypothesis is not None
    ]
    rates = [100 * Levenshtein.distance(label, heard) / len(label) for label, heard in pairs if label]
    return statistics.median(rates) if rates else None


def can_judge(cer: float | None) -> bool:
    """Return whether a model with this CER on the typical clip is good enough to judge labels."""
    return cer is None or cer <= HIGHEST_USEFUL_CER


def judge_labels(clips: Sequence[Labelled], listener: Listener, *, trusts_the_model: bool) -> list[Verdict]:
    """Return a verdict on each label. Without `trusts_the_model`, only silence is rejected. All ranks must call it."""
    labels = [letters_of(clip.question.text) for clip in clips]
    heard = [letters_of(clip.hypothesis or "") for clip in clips]
    least = _similarity_by_chance(labels, heard)
    if listener.weighs_texts:
        least = max(least, _SIMILARITY_THAT_NEEDS_NO_EVIDENCE)
    scores = [
        verdicts.score(max(similarity(label, text), similarity(label, without_loops(text, clip.seconds))), least)
        for clip, label, text in zip(clips, labels, heard, strict=True)
    ]

    if listener.weighs_texts and trusts_the_model:
        doubtful = [number for number, score in enumerate(scores) if score < verdicts.LIMIT and labels[number]]
        for number, evidence in zip(doubtful, listener.weigh([clips[each].question for each in doubtful]), strict=True):
            if isinstance(evidence, float):
                scores[number] = verdicts.score(evidence, _LEAST_EVIDENCE, **_RANGE_OF_EVIDENCE)

    found = []
    for clip, score in zip(clips, scores, strict=True):
        if clip.hypothesis is None:
            found.append(Verdict(0.0, verdicts.NO_SPEECH, ""))
        else:
            found.append(verdicts.judged(score, _fault_of(clip, score) if trusts_the_model else "", clip.hypothesis))
    return found


def _similarity_by_chance(labels: Sequence[str], heard: Sequence[str]) -> float:
    """Return the similarity that a hypothesis seldom reaches with another clip's label."""
    others = [*labels[len(labels) // 2 :], *labels[: len(labels) // 2]]
    chance = [similarity(other, text) for own, other, text in zip(labels, others, heard, strict=True) if other != own]
    return float(np.clip(np.quantile(chance or [0], _QUANTILE_OF_CHANCE), *_LIMITS_OF_SIMILARITY))


def _fault_of(clip: Labelled, score: float) -> str:
    """Return why a label is rejected, or ""."""
    if _is_partial(clip):
        return verdicts.PARTLY_WRONG_TEXT
    return verdicts.WRONG_TEXT if score < verdicts.LIMIT else ""


def _is_partial(clip: Labelled) -> bool:
    """Return whether a label and its hypothesis agree well, but for a long stretch that one of them lacks."""
    label = Transcript(clip.question.text)
    heard = without_loops(letters_of(clip.hypothesis or ""), clip.seconds)
    shorter, longer = sorted([label.letters, heard], key=len)
    # A number that one side spells out would look like a gap.
    if len(shorter) < label.token_length or any(map(str.isdigit, label.letters)) != any(map(str.isdigit, heard)):
        return False
    shortest_gap = max(_TOKENS_IN_A_GAP * label.token_length, _SHARE_OF_A_GAP * len(longer))
    return (
        longest_gap(shorter, longer) >= shortest_gap and fuzz.partial_ratio(shorter, longer) >= _AGREEMENT_OUTSIDE_A_GAP
    )
