"""Chooses a few shapes, the buckets, to which all the batches of a run can be padded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]  # the batch size, followed by the length of each input sequence

MOST_BUCKETS = 48
_PADDING_ALLOWED = 0.12  # fewer buckets start sooner, and are more likely to hold a batch that was not foreseen


@dataclass(frozen=True)
class Fit:
    """How well some buckets suit some batches."""

    served: float  # the share of the batches that have a bucket
    padding: float  # the positions that the buckets add to those batches, as a share, in the worst sequence


def choose_buckets(counts: Mapping[Shape, int]) -> list[Shape]:
    """Return buckets that hold all these shapes, the smallest first. `counts` says how often each shape occurs.

    Each shape starts as its own bucket. The two that are cheapest to merge are then merged, again and again, until
    there are few enough and the next merge would add too much padding.
    """
    shapes = sorted(counts)
    buckets = np.array(shapes)
    batches = np.array([counts[shape] for shape in shapes])
    unpadded = batches @ _positions(buckets)

    while len(buckets) > 1:
        held = batches[:, None] * _positions(buckets) / unpadded
        merged = np.maximum(buckets[:, None], buckets)
        added = (batches[:, None] + batches)[..., None] * _positions(merged) / unpadded - held[:, None] - held
        costs = added.sum(axis=-1)
        np.fill_diagonal(costs, np.inf)
        kept, dropped = np.unravel_index(costs.argmin(), costs.shape)
        padding = (held.sum(axis=0) + added[kept, dropped]).max() - 1
        if padding > _PADDING_ALLOWED and len(buckets) <= MOST_BUCKETS:
            break
        buckets[kept] = merged[kept, dropped]
        batches[kept] += batches[dropped]
        buckets, batches = np.delete(buckets, dropped, axis=0), np.delete(batches, dropped)
    return sorted(set(map(tuple, buckets.tolist())), key=lambda bucket: (bucket[0] * sum(bucket[1:]), bucket))


def bucket_for(shape: Shape, buckets: Iterable[Shape]) -> Shape | None:
    """Return the first bucket that holds this shape, or None."""
    for bucket in buckets:
        if all(size <= room for size, room in zip(shape, bucket, strict=True)):
            return bucket
    return None


def fit_of(shapes: Sequence[Shape], buckets: Sequence[Shape]) -> Fit:
    """Return how many of these shapes the buckets hold, and with how much padding."""
    pairs = [(shape, bucket) for shape in shapes if (bucket := bucket_for(shape, buckets))]
    if not pairs:
        return Fit(served=0.0, padding=0.0)
    unpadded, padded = _positions(np.array(pairs)).sum(axis=0)
    return Fit(served=len(pairs) / len(shapes), padding=float((padded / unpadded).max() - 1))


def _positions(shapes: np.ndarray) -> np.ndarray:
    """Return the batch size times each length, for shapes that lie along the last axis."""
    return shapes[..., :1] * shapes[..., 1:]
