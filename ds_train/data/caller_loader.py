"""Groups the batches of a caller's own loader into optimizer steps. Ranks may have different numbers of batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ds_train import distributed
from ds_train.data.batches import Batch, StepBatches, StepPosition
from ds_train.data.dataset import require_keyword_arguments
from ds_train.metrics.meters import length_of


def steps_from(
    loader: Iterable[Mapping[str, Any]], accum_grad: int, epoch: int = 0, data_slice: int = 0, batches_done: int = 0
) -> Iterator[StepBatches]:
    """Yield the loader's batches in steps of `accum_grad`, until every rank has run out.

    A rank that runs out early repeats a batch as a dummy. `batches_done` is counted per rank. All ranks must iterate
    together.
    """
    remaining = map(_as_batch, loader)
    ranks = distributed.world_size()
    spare: Batch | None = None
    while True:
        batches = list(islice(remaining, accum_grad))
        counts = distributed.all_gather_object(len(batches))
        most = max(counts)
        if most == 0:
            return

        if batches:
            spare = batches[0].as_dummy()
        if min(counts) == 0:
            spare = _borrow_if_any_rank_lacks(spare)
        assert spare is not None
        batches += [spare.as_dummy() for _ in range(most - len(batches))]

        expected_batches = max(length_of(loader) or 0, batches_done + most)
        position = StepPosition(
            epoch=epoch,
            data_slice=data_slice,
            first_batch=batches_done * ranks,
            batch_count=most * ranks,
            slice_batches=expected_batches * ranks,
        )
        batches_done += most
        yield StepBatches(position, tuple(batches))


def _borrow_if_any_rank_lacks(spare: Batch | None) -> Batch | None:
    """Return a batch to use as a dummy: this rank's `spare`, if every rank has one.

    Otherwise every rank gets the spare of the first rank that has one. All ranks must call it.
    """
    if all(distributed.all_gather_object(spare is not None)):
        return spare
    return next(batch for batch in distributed.all_gather_object(spare) if batch is not None)


def _as_batch(inputs: Mapping[str, Any]) -> Batch:
    """Wrap a caller's dict of model arguments in a `Batch`, whose items are named "item 0", "item 1" and so on."""
    require_keyword_arguments(inputs)
    keys = tuple(f"item {number}" for number in range(_batch_size(inputs)))
    return Batch(inputs, seed=None, keys=keys)


def _batch_size(inputs: Mapping[str, Any]) -> int:
    """Return the first dimension of the first input tensor that has one, or 1 if there is none."""
    for value in inputs.values():
        if isinstance(value, torch.Tensor) and value.dim() > 0:
            return len(value)
    return 1
