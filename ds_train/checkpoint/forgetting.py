"""Measures how much a blend has forgotten, and chooses among blends.

A blend interpolates between the starting and the tuned weights. Its forgetting is the rise of the error rate on the
validation sets after the first. This module reads no files.
"""

import math
from collections.abc import Mapping, Sequence

from ds_train.checkpoint.ledger import BlendCandidate, Scores, first_set
from ds_train.metrics.stats import INSERTED_WORDS, LOSS

_ROUNDING = 1e-9  # the tolerance for the difference of two error rates


def choose(candidates: Sequence[BlendCandidate], metric: str, limit: float) -> BlendCandidate:
    """Return the candidate with the lowest error rate on the first validation set, among those within `limit`.

    `limit` is the most points by which the error rate may rise on each of the other sets. The first candidate must be
    the starting weights, which always qualify. Ties go to the lower loss.
    """
    start = candidates[0]
    allowed = [each for each in candidates[1:] if is_within_limit(each.scores, start.scores, metric, limit)]

    def sort_key(candidate: BlendCandidate) -> tuple[float, float]:
        stats = first_set(candidate.scores)
        return _errors(stats, metric), _inf_if_none(stats.get(LOSS.name))

    return min([start, *allowed], key=sort_key)


def is_within_limit(scores: Scores, start: Scores, metric: str, limit: float) -> bool:
    """Return whether the error rate has risen by at most `limit` points on every set after the first."""
    return points_lost(scores, start, metric) <= limit + _ROUNDING


def points_lost(scores: Scores, start: Scores, metric: str) -> float:
    """Return the largest rise of the error rate since `start`, in points, over the validation sets after the first."""
    _, *other_sets = start
    return max(_errors(scores[name], metric) - _errors(start[name], metric) for name in other_sets)


def stat_for(stats: Mapping[str, float | None], metric: str) -> str:
    """Return the name of the stat to judge a validation set by: `metric`, or "inserted_words" if it has only that.

    Such a set's references are all empty. Each inserted word then counts as one point.
    """
    return INSERTED_WORDS if metric not in stats and INSERTED_WORDS in stats else metric


def _errors(stats: Mapping[str, float | None], metric: str) -> float:
    """Return a set's `metric`, or its count of inserted words if all its references are empty.

    A missing value counts as infinity.
    """
    return _inf_if_none(stats.get(stat_for(stats, metric)))


def _inf_if_none(value: float | None) -> float:
    return math.inf if value is None else value
