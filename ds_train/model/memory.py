"""Estimates the memory of a model's training state, and recognises and survives out-of-memory errors."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from ds_train.model.parameters import count_trained_parameters
from ds_train.model.precision import Precision
from ds_train.utils.log import warn_once

FP32_BYTES = 4

# Only torch's own allocator for the GPU has a class for this error.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_NO_ENGINE = "unable to find an engine"

Item = TypeVar("Item")
Result = TypeVar("Result")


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


def is_out_of_memory(error: BaseException, items: int = 1) -> bool:
    """Return whether an error on a batch of this many items means that the GPU's or the host's memory ran out.

    cuDNN finds no engine if it has no room to work in, but also for other reasons. So that error counts only while a
    smaller batch can still be tried, and comes to light if a single item fails too.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    message = str(error)
    return any(phrase in message for phrase in _OUT_OF_MEMORY) or (items > 1 and _NO_ENGINE in message)


def in_halves_if_needed(work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]) -> list[Result]:
    """Return the results of working on a batch. If that runs out of memory, work on each half in turn."""
    try:
        return list(work(items))
    except (RuntimeError, MemoryError) as error:
        if len(items) < 2 or not is_out_of_memory(error, len(items)):
            raise
    gc.collect()  # only now, since the traceback held the failed batch's tensors
    warn_once("decoding ran out of memory, so some batches are decoded in halves")
    middle = len(items) // 2
    return in_halves_if_needed(work, items[:middle]) + in_halves_if_needed(work, items[middle:])
