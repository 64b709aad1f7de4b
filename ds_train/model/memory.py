"""Estimates the memory of a model's training state, and recognises out-of-memory errors."""

from dataclasses import dataclass

import torch
from torch import nn

from ds_train.model.parameters import count_trained_parameters
from ds_train.model.precision import Precision

FP32_BYTES = 4


@dataclass(frozen=True)
class StateBytes:
    """The bytes of weights, gradients and optimizer state on one rank's device, without activations or buffers."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        """The bytes of the weights, the gradients and the optimizer state together."""
        return self.weights + self.gradients + self.optimizer


def bytes_per_element(precision: Precision) -> int:
    """Return the bytes in one element of a trained parameter, or of its gradient."""
    if precision.half_weights:
        return precision.dtype.itemsize
    return FP32_BYTES


def estimate_state(
    model: nn.Module, precision: Precision, *, stage: int, ranks: int, offloads: bool, moments: int = 2
) -> StateBytes:
    """Estimate one rank's bytes of device memory for weights, gradients and optimizer state at this ZeRO stage.

    `moments` is how many numbers the optimizer keeps for each weight.
    """
    trained = count_trained_parameters(model)
    gradients: float = bytes_per_element(precision) * trained
    weights = gradients + sum(_frozen_bytes(each, precision) for each in model.parameters() if not each.requires_grad)

    optimizer: float = moments * FP32_BYTES * trained
    if precision.half_weights:
        optimizer += FP32_BYTES * trained  # their masters
    if offloads:
        optimizer = 0

    if stage >= 1:
        optimizer /= ranks
    if stage >= 2:
        gradients /= ranks
    if stage == 3:
        weights /= ranks
    return StateBytes(weights, gradients, optimizer)


def _frozen_bytes(parameter: nn.Parameter, precision: Precision) -> int:
    """Return the bytes that a frozen parameter takes. A frozen LLM may stay in the half precision that it came in."""
    if precision.half_weights:
        return parameter.numel() * precision.dtype.itemsize
    return parameter.numel() * parameter.element_size()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that the GPU's or the host's memory ran out."""
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
