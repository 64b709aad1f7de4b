"""The choice of shapes for CUDA graphs."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ds_train.model.graphs.buckets import MOST_BUCKETS, Fit, bucket_for, choose_buckets, fit_of

SHAPES = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 40), st.integers(1, 500)), min_size=1, max_size=80)


@given(SHAPES)
def test_every_shape_gets_one_of_a_few_buckets_whatever_the_order(shapes):
    buckets = choose_buckets(Counter(shapes))
    assert len(buckets) <= MOST_BUCKETS
    assert buckets == choose_buckets(Counter(reversed(shapes)))
    for shape in shapes:
        assert min(room - size for size, room in zip(shape, bucket_for(shape, buckets), strict=True)) >= 0


def test_batches_of_one_budget_need_few_buckets_and_little_padding():
    shapes = [(1000 // frames, frames) for frames in range(20, 300)]
    buckets = choose_buckets(Counter(shapes))
    padded = sum(rows * frames for rows, frames in (bucket_for(shape, buckets) for shape in shapes))
    assert len(buckets) < 20
    assert padded < 1.15 * sum(rows * frames for rows, frames in shapes)


def test_the_fit_counts_the_batches_that_are_served_and_their_worst_padded_sequence():
    assert fit_of([(2, 5, 10), (1, 10, 20), (3, 1, 1), (2, 11, 1)], [(2, 10, 25)]) == Fit(served=0.5, padding=1.5)
