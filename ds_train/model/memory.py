"""How much memory a model's training state takes, and how to tell that memory ran out."""

from dataclasses import dataclass

import torch
from torch import nn

from ds_train.model.parameters import count_parameters, count_trained_parameters
from ds_train.model.precision import Precision

FP32_BYTES = 4
_HALF_BYTES = 2
_ADAM_BYTES = 2 * FP32_BYTES  # two moments


@dataclass(frozen=True)
class StateBytes:
    """What one rank's device holds whatever the batch is. Activations come on top."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer


def estimate_state(model: nn.Module, precision: Precision, *, stage: int, ranks: int, offloads: bool) -> StateBytes:
    """For Adam. At stage 2 a rank holds whole gradients until the step's reduction, so only stage 3 shards them."""
    element_bytes = _HALF_BYTES if precision.half_weights else FP32_BYTES
    trained = count_trained_parameters(model)
    weights: float = element_bytes * count_parameters(model)
    gradients: float = element_bytes * trained

    optimizer: float = _ADAM_BYTES * trained
    has_masters = stage in (1, 2) or precision.half_weights
    if has_masters:
        optimizer += FP32_BYTES * trained
    if offloads:
        optimizer = 0

    if stage > 0:
        optimizer /= ranks
    if stage == 3:
        weights /= ranks
        gradients /= ranks
    return StateBytes(weights, gradients, optimizer)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
