"""Windows from a loader that somebody else made, whose ranks may have different numbers of batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ds_train import distributed
from ds_train.data.batches import Batch, Span, Window
from ds_train.errors import UserError
from ds_train.metrics.meters import length_of


def windows_from(
    loader: Iterable[Mapping[str, Any]], accum_grad: int, epoch: int = 0, data_slice: int = 0, done: int = 0
) -> Iterator[Window]:
    """Collective. A rank that has run out repeats its last batch as a filler. `done` counts one rank's batches."""
    batches, ranks = map(_batch, loader), distributed.world_size()
    spare: Batch | None = None
    while True:
        mine = list(islice(batches, accum_grad))
        counts = distributed.gather(len(mine))
        if not any(counts):
            return
        spare = mine[0].as_filler() if mine else spare
        if 0 in counts and not all(distributed.gather(spare is not None)):
            spare = next(filter(None, distributed.gather(spare)))
        assert spare is not None
        fillers = [spare.as_filler() for _ in range(max(counts) - len(mine))]
        planned = max(length_of(loader) or 0, done + max(counts))
        span = Span(epoch, data_slice, done * ranks, max(counts) * ranks, planned * ranks, False, False)
        done += max(counts)
        yield Window(span, (*mine, *fillers))


def _batch(inputs: Mapping[str, Any]) -> Batch:
    if not isinstance(inputs, Mapping):
        raise UserError(f"a batch must be a dict of the model's arguments, not a {type(inputs).__name__}")
    size = next((len(value) for value in inputs.values() if isinstance(value, torch.Tensor) and value.dim()), 1)
    return Batch(inputs, None, tuple(f"item {number}" for number in range(size)))
