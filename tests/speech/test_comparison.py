"""The interval for the difference of two error rates."""

import numpy as np
import pytest
from scipy import stats

from ds_train.speech.scoring.error_rates import Errors
from ds_train.speech.scoring.evaluation import difference


def errors(counts, lengths):
    return [
        Errors(substitutions=int(count), deletions=0, insertions=0, length=int(length))
        for count, length in zip(counts, lengths, strict=True)
    ]


@pytest.mark.parametrize(("size", "gain"), [(40, 0.0), (200, 0.05), (200, -0.05)])
def test_it_agrees_with_scipys_paired_bootstrap(size, gain):
    random = np.random.default_rng(size)
    lengths = random.integers(2, 40, size)
    hardness = random.uniform(0.1, 0.8, size)  # shared, so that an interval that is not paired is far wider
    ours, theirs = random.binomial(lengths, hardness - gain), random.binomial(lengths, hardness)

    def points(ours, theirs, lengths, axis):
        return 100 * (ours.sum(axis) - theirs.sum(axis)) / lengths.sum(axis)

    expected = stats.bootstrap((ours, theirs, lengths), points, paired=True, method="percentile", rng=random)
    low, high = expected.confidence_interval
    found = difference(errors(ours, lengths), errors(theirs, lengths))
    assert (found.low, found.high) == pytest.approx((low, high), abs=0.03 * (high - low))
    assert found.points == pytest.approx(points(ours, theirs, lengths, 0))
    assert (low < 0 < high) == (gain == 0)
    assert found.verdict == {0: "too close to call", 0.05: "better", -0.05: "worse"}[gain]
    assert difference(errors(ours, lengths), errors(theirs, lengths)) == found


def test_a_model_against_itself_gives_zero():
    own = errors([0, 3, 1, 7, 2, 2, 0], [5, 9, 4, 8, 3, 6, 1])
    found = difference(own, own)
    assert (found.points, found.low, found.high, found.verdict) == (0, 0, 0, "too close to call")


def test_a_handful_of_utterances_decides_nothing():
    found = difference(errors([0] * 5, [4] * 5), errors([4] * 5, [4] * 5))
    assert (found.high, found.verdict) == (-100, "too close to call")


def test_a_resample_of_empty_references_does_not_blow_up_the_interval():
    """A third of the resamples miss the one utterance that has words. The others have at most 9 errors in 100."""
    lengths = [100] + [0] * 9
    found = difference(errors([0] + [1] * 9, lengths), errors([0] * 10, lengths))
    assert (found.points, found.high) == (9, 10)
