"""Lets a model run, and then undoes all that its forward and backward have changed, such as its buffers."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from ds_train.model.meta_device import is_large
from ds_train.model.precision import Precision
from ds_train.utils import torch_internals

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)  # other kinds may be read-only
_STAND_IN_SPREAD = 0.02  # as weights are commonly drawn

BufferSlot = tuple[nn.Module, str]  # a module, and the name of one of its own buffers


@contextmanager
def on_device_and_back(
    model: nn.Module, precision: Precision, device: torch.device, *, stand_ins: bool
) -> Iterator[None]:
    """Put the model on the device as the engine will hold it, and restore it exactly when the block ends.

    With `stand_ins`, all its large parameters share one tensor of noise.
    """
    large = [parameter for parameter in model.parameters() if stand_ins and is_large(parameter)]
    largest = max((parameter.numel() for parameter in large), default=0)

    @cache
    def noise(dtype: torch.dtype) -> torch.Tensor:
        return (_STAND_IN_SPREAD * torch.randn(largest, generator=torch.Generator())).to(device, dtype)

    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(_attributes_kept(module))
            undo.enter_context(_on_copies_of_buffers(module, device))
        for parameter in model.parameters():
            dtype = parameter.dtype
            if precision.half_weights and parameter.is_floating_point():
                dtype = precision.dtype
            if stand_ins and is_large(parameter):
                values = noise(dtype)[: parameter.numel()].view(parameter.shape)
            else:
                values = parameter.data.to(device, dtype)
            undo.enter_context(_values_and_gradient_kept(parameter, values))
        yield


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """Restore a module's plain attributes when the block ends, such as `training` or a count of calls.

    If the module has gained parameters in the block, only `training` and its random generators are restored.
    """
    attributes = vars(module)
    own = dict(attributes)
    contents = [(value, value.copy()) for value in own.values() if type(value) in _CONTAINERS]
    generators = [(value, value.get_state()) for value in own.values() if isinstance(value, torch.Generator)]
    parameters = set(module.parameters())
    for name, value in own.items():
        if type(value) is torch.Tensor and not value.requires_grad:
            attributes[name] = value.clone()
    try:
        yield
    finally:
        if parameters.issuperset(module.parameters()):
            _refill(attributes, own)
            for container, items in contents:
                _refill(container, items)
        else:  # it has built a layer in its first forward, and the optimizer has to find that
            module.training = own["training"]
        for generator, state in generators:
            generator.set_state(state)


def _refill(container: Any, items: Any) -> None:
    """Replace the contents of a list, a deque, a set or a dict, in place."""
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(items)


@contextmanager
def _on_copies_of_buffers(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Give a module copies of its buffers on the device inside the block, and its own back afterwards."""
    table = torch_internals.buffer_table(module)
    own = dict(table)
    try:
        for name, buffer in own.items():
            if buffer is not None:
                table[name] = buffer.to(device, copy=True)
        yield
    finally:
        table.update(own)


@contextmanager
def _values_and_gradient_kept(parameter: nn.Parameter, moved: torch.Tensor) -> Iterator[None]:
    """Give a parameter the `moved` values inside the block, and restore its values and gradient afterwards.

    A forward may write to a parameter, as an embedding with `max_norm` does.
    """
    values = parameter.data
    gradient = parameter.grad
    backup = None
    if moved.device == values.device and moved.data_ptr() == values.data_ptr():
        backup = values.to("cpu", copy=True)  # on the device it would take the room that the probe measures
    try:
        parameter.grad = None
        parameter.data = moved
        yield
    finally:
        if backup is not None:
            values.copy_(backup)
        parameter.grad = None
        parameter.data = values
        parameter.grad = gradient


def saved_buffers(model: nn.Module) -> list[BufferSlot]:
    """Return the module and the name of each buffer that goes into a checkpoint."""
    saved_names = model.state_dict().keys()
    slots = []
    for full_name, _buffer in model.named_buffers():
        if full_name in saved_names:
            owner, _, name = full_name.rpartition(".")
            slots.append((model.get_submodule(owner), name))
    return slots


class BufferSnapshot:
    """Copies of some buffers, with which they can be restored later."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self._copies = [(module, name, getattr(module, name).clone()) for module, name in slots]

    def restore(self) -> None:
        """Put the saved values back into the modules' buffers."""
        for module, name, values in self._copies:
            getattr(module, name).data = values
