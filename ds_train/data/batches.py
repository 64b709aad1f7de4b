"""The input of the training loop: the batches of one optimizer step, and that step's position in the plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ds_train.task import map_tensors, tensors_in


class Unreadable(NamedTuple):
    """An item that failed to load."""

    item_id: int
    reason: str


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass."""

    inputs: Mapping[str, Any]  # the model's keyword arguments
    seed: int | None  # for the model's own randomness, such as dropout
    keys: tuple[str, ...]  # one for each item
    length: int = 0  # of all its items together, without padding
    is_dummy: bool = False  # run only so that this rank enters every collective; its weight is zero
    # Item ids by their slot in the planned batch. An item's seed depends on its slot, so a part can be read again.
    slots: Mapping[int, int] = field(default_factory=dict)
    share: float = 1.0  # the fraction of the planned batch's items that this batch holds

    @property
    def nbytes(self) -> int:
        """The total size of the input tensors, in bytes."""
        return sum(tensor.nbytes for tensor in tensors_in(self.inputs))

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Return a copy of the batch with `function` applied to each input tensor."""
        return replace(self, inputs=map_tensors(self.inputs, function))

    def as_dummy(self) -> "Batch":
        """Return a copy that is marked as a dummy batch. Tensors are cloned, because models change inputs in place."""
        return replace(self.map_tensors(torch.clone), is_dummy=True)


@dataclass(frozen=True)
class StepPosition:
    """Where an optimizer step lies in the plan. Batches are counted over all ranks, from the start of the slice."""

    epoch: int
    data_slice: int
    first_batch: int
    batch_count: int
    slice_batches: int  # in the whole slice
    ends_slice: bool = False
    ends_epoch: bool = False


@dataclass(frozen=True)
class StepBatches:
    """This rank's batches for one optimizer step. Dummy batches make the count equal on every rank."""

    position: StepPosition
    batches: tuple[Batch, ...]
    unreadable: tuple[Unreadable, ...] = ()
    is_empty: bool = False  # no batch of the step, on any rank, could be read

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "StepBatches":
        """Return a copy of the step with `function` applied to each input tensor of each batch."""
        return replace(self, batches=tuple(batch.map_tensors(function) for batch in self.batches))

    def pin_memory(self) -> "StepBatches":
        """Return a copy with its tensors in pinned memory. torch's DataLoader calls this."""
        return self.map_tensors(_pinned)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense CPU tensor in pinned memory, and any other unchanged. A caller's data may be on a GPU already."""
    if tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.pin_memory()
    return tensor
