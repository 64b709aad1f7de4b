"""Runs one forward and backward without an engine, and leaves the model unchanged. The memory probe uses it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ds_train.model.passes import applied
from ds_train.model.precision import Precision, emulate_if_needed, precision_passes
from ds_train.model.snapshot import on_device_and_back
from ds_train.task import ModelOutput, map_tensors


@dataclass(frozen=True)
class Conditions:
    """The precision, device and memory use that the engine will have, for a dry run to imitate."""

    precision: Precision
    device: torch.device
    state_bytes: float  # all that will be on the device beside activations; the dry run reserves the rest
    keeps_gradients: bool
    shards_weights: bool  # then the large ones are stand-ins, since the real ones may not fit or be on this rank


def try_batch(model: nn.Module, inputs: Mapping[str, Any], conditions: Conditions) -> list[str]:
    """Run one batch forward and backward under the engine's memory use, and leave the model unchanged.

    Return the parameters' names in the order that their gradients came.
    """
    precision = conditions.precision
    device = conditions.device
    own_values = [parameter.data for parameter in model.parameters()]
    with (
        imitating_the_engine(model, precision, device, stand_ins=conditions.shards_weights),
        _noting_gradients(model, keep=conditions.keeps_gradients) as arrivals,
    ):
        reserved = reserve(conditions.state_bytes, device, held=[*own_values, *model.parameters()])
        output = ModelOutput.parse(model(**copy_batch(inputs, device)))
        output.loss.backward()
        del reserved
    return _with_absent_ones(model, arrivals)


@contextmanager
def imitating_the_engine(
    model: nn.Module, precision: Precision, device: torch.device, *, stand_ins: bool
) -> Iterator[None]:
    """Put the model on the device, in training mode and in this precision, and restore it when the block ends."""
    with (
        on_device_and_back(model, precision, device, stand_ins=stand_ins),
        applied(model, precision_passes(precision, device), device),
        emulate_if_needed(precision.dtype, device),
    ):
        model.train()
        yield


def reserve(total_bytes: float, device: torch.device, held: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return a tensor that, together with the `held` tensors, takes `total_bytes` of the device's memory.

    The tensor is empty on a CPU, or if `held` already takes that much.
    """
    if device.type == "cpu":
        return torch.empty(0)  # the host grants memory that is never touched, so reserving it would show nothing
    storages = [tensor.untyped_storage() for tensor in held if tensor.device == device]
    held_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return torch.empty(max(0, int(total_bytes) - held_bytes), dtype=torch.uint8, device=device)


def activations_limited(model: nn.Module, limit: float) -> AbstractContextManager:
    """Return a context in which a forward raises MemoryError if it saves more than `limit` bytes for backward."""
    seen = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    total = 0

    def count(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal total
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in seen:
            seen.add(tensor.untyped_storage().data_ptr())
            total += tensor.untyped_storage().nbytes()
        if total > limit:
            raise MemoryError
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)


@contextmanager
def _noting_gradients(model: nn.Module, *, keep: bool) -> Iterator[list[str]]:
    """Give a `with` block a list that fills with parameters' names as their gradients arrive.

    Without `keep`, each gradient is freed at once.
    """
    arrivals: list[str] = []

    def note(name: str, parameter: nn.Parameter) -> None:
        arrivals.append(name)
        if not keep:
            parameter.grad = None

    with ExitStack() as hooks:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(note, name)))
        yield arrivals


def _with_absent_ones(model: nn.Module, arrivals: list[str]) -> list[str]:
    """Return all parameters' names in the order of arrival, including those that got no gradient.

    A skipped layer, as with stochastic depth, follows the layer that comes after it in the model.
    """
    positions = {name: position for position, name in enumerate(arrivals)}
    names = [name for name, _ in model.named_parameters()][::-1]
    position = len(arrivals)
    for name in names:
        position = positions.setdefault(name, position)
    return sorted(names, key=positions.__getitem__)


def copy_batch(tensors: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a copy of a batch with all its tensors copied to the device."""
    return map_tensors(tensors, lambda tensor: tensor.to(device, copy=True))
