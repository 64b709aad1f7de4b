"""The score and the reason that each line of a prepared corpus gets."""

from typing import NamedTuple

import numpy as np

LIMIT = 0.5  # a line with a lower score is rejected

UNREADABLE = "the audio or its text cannot be read"
NO_SPEECH = "silence or noise"
WRONG_TEXT = "the text is not what is said"
PARTLY_WRONG_TEXT = "the text has too many words, or too few"
NOT_SPOKEN = "the text was not found in the audio"
NOT_IN_THE_TRANSCRIPT = "the speech was not found in the transcript"
UNCLEAR_CUT = "it is not clear where the text starts or ends"
LOOP = "the model repeats itself"
DOUBTFUL = "the model is not sure of the words"

_HIGHEST_WHEN_REJECTED = 0.49


class Verdict(NamedTuple):
    """A score from 0 to 1, the reason for a rejection or "", and what the model heard."""

    score: float
    reason: str
    hypothesis: str


def score(measure: float, least: float, *, lowest: float = 0.0, highest: float = 1.0) -> float:
    """Map a measure onto a score from 0 to 1, on which the least value that is accepted lies at `LIMIT`."""
    return float(np.interp(measure, [lowest, least, highest], [0, LIMIT, 1]))


def judged(value: float, reason: str, hypothesis: str) -> Verdict:
    """Return a verdict with a rounded score, which is under `LIMIT` if there is a reason to reject."""
    return Verdict(round(min(value, _HIGHEST_WHEN_REJECTED) if reason else value, 3), reason, hypothesis)
