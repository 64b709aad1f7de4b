"""What a blend has lost on the sets that must not be forgotten, and the choice among blends. Pure logic, no files."""

import math
from collections.abc import Mapping, Sequence

from ds_train.checkpoint.ledger import BlendCandidate, Scores, first_set
from ds_train.metrics.stats import INSERTED_WORDS

_ROUNDING = 1e-9  # of a difference of two error rates


def choose(trials: Sequence[BlendCandidate], metric: str, limit: float) -> BlendCandidate:
    """The best on the first set of those within the limit. The first trial is the start, which always is."""
    start = trials[0]
    allowed = [trial for trial in trials[1:] if is_within_limit(trial.scores, start.scores, metric, limit)]

    def badness(trial: BlendCandidate) -> tuple[float, float]:
        stats = first_set(trial.scores)
        return _errors(stats, metric), _or_worst(stats.get("loss"))

    return min([start, *allowed], key=badness)


def is_within_limit(scores: Scores, start: Scores, metric: str, limit: float) -> bool:
    return points_lost(scores, start, metric) <= limit + _ROUNDING


def points_lost(scores: Scores, start: Scores, metric: str) -> float:
    """The most that any set but the first has lost."""
    _, *other_sets = start
    return max(_errors(scores[name], metric) - _errors(start[name], metric) for name in other_sets)


def stat_for(stats: Mapping[str, float | None], metric: str) -> str:
    """Return the stat that stands for `metric` on a set. Empty references have no rate, so each word is a point."""
    return INSERTED_WORDS if metric not in stats and INSERTED_WORDS in stats else metric


def _errors(stats: Mapping[str, float | None], metric: str) -> float:
    return _or_worst(stats.get(stat_for(stats, metric)))


def _or_worst(value: float | None) -> float:
    return math.inf if value is None else value
