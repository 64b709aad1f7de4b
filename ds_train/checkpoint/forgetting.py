"""What a blend has lost on the sets that must not be forgotten, and the choice among blends. Pure logic, no files."""

import math
from collections.abc import Sequence

from ds_train.checkpoint.ledger import Scores, Trial, first_set

_ROUNDING = 1e-9  # of a difference of two error rates


def choose(trials: Sequence[Trial], metric: str, limit: float) -> Trial:
    """The best on the first set of those within the limit. The first trial is the start, which always is."""
    start = trials[0]
    allowed = [trial for trial in trials[1:] if is_within_limit(trial.scores, start.scores, metric, limit)]

    def badness(trial: Trial) -> tuple[float, float]:
        stats = first_set(trial.scores)
        return _or_worst(stats.get(metric)), _or_worst(stats.get("loss"))

    return min([start, *allowed], key=badness)


def is_within_limit(scores: Scores, start: Scores, metric: str, limit: float) -> bool:
    return points_lost(scores, start, metric) <= limit + _ROUNDING


def points_lost(scores: Scores, start: Scores, metric: str) -> float:
    """The most that any set but the first has lost."""
    _, *other_sets = start
    return max(_or_worst(scores[name].get(metric)) - _or_worst(start[name].get(metric)) for name in other_sets)


def _or_worst(value: float | None) -> float:
    return math.inf if value is None else value
