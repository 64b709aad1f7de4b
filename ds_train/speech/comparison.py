"""Whether one model is better than another on the same utterances, or only luckier."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.speech.error_rates import Errors

_RESAMPLES = 10_000
_SEED = 0
_TAILS_PERCENT = (2.5, 97.5)
# A coin falls the same way five times running in one try of 16, so no fewer can show anything at 95%.
FEWEST_UTTERANCES = 6

BETTER = "better"
WORSE = "worse"
TOO_CLOSE = "too close to call"


@dataclass(frozen=True)
class Difference:
    """One error rate minus another, in points, with the ends of its 95% interval.

    Empty references have no rate. The difference is then in the number of errors, which are all insertions.
    """

    points: float
    low: float
    high: float
    utterances: int

    @property
    def verdict(self) -> str:
        if self.utterances < FEWEST_UTTERANCES or self.low <= 0 <= self.high:
            return TOO_CLOSE
        return BETTER if self.high < 0 else WORSE


def difference(ours: Sequence[Errors], theirs: Sequence[Errors]) -> Difference:
    """A paired percentile bootstrap: each resample draws utterances, with both models' errors on them."""
    extra_errors = np.array([one.total - other.total for one, other in zip(ours, theirs, strict=True)])
    lengths = np.array([errors.length for errors in ours])
    count = len(lengths)
    whole_length = lengths.sum()

    def points(drawn: np.ndarray) -> float:
        if not whole_length:
            return float(extra_errors[drawn].sum())
        # A resample may hold only empty references.
        return float(100 * extra_errors[drawn].sum() / (lengths[drawn].sum() or whole_length))

    random = np.random.default_rng(_SEED)
    resampled = [points(random.integers(count, size=count)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(resampled, _TAILS_PERCENT).tolist()
    return Difference(points(np.arange(count)), low, high, count)
