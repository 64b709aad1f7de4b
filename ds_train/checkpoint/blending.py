"""Blends of the weights that a run started from and those that it tuned, and the choice among them."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint.ledger import Scores, Trial, first_set
from ds_train.checkpoint.weights import LEFT_OUT_KEY, Weights, load_file, load_weights, tie_owners

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the tuned weights

_ROUNDING = 1e-9  # of a difference of two error rates


def write_blend(start: Weights, tuned_file: Path, share: float, path: Path) -> None:
    """It has the tuned file's tensors, with their ties."""
    tuned = load_weights(tuned_file)
    blended = dict(tuned)
    for name, owner in tie_owners(tuned).items():
        if name == owner:
            blended[name] = _blend(start[name], tuned[name], share)
        else:
            blended[name] = blended[owner]

    contents = {"state_dict": blended}
    left_out = load_file(tuned_file).get(LEFT_OUT_KEY)
    if left_out:
        contents[LEFT_OUT_KEY] = left_out
    path.parent.mkdir(exist_ok=True)
    distributed.save_tensors(contents, path)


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


def _blend(start: torch.Tensor, tuned: torch.Tensor, share: float) -> torch.Tensor:
    if share == 0:
        return start.to(tuned.dtype, copy=True)
    if not tuned.is_floating_point():  # a counter
        return tuned
    return torch.lerp(start.to(tuned.dtype), tuned, share)


def _or_worst(value: float | None) -> float:
    return math.inf if value is None else value
