"""One forward and backward on the unsharded model, which leaves no trace in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ds_train import torch_internals
from ds_train.model.emulation import emulate_if_needed
from ds_train.model.passes import applied
from ds_train.model.precision import Precision, precision_passes
from ds_train.task import ModelOutput, map_tensors


def try_batch(
    model: nn.Module, inputs: Mapping[str, Any], precision: Precision, device: torch.device, reserved_bytes: int
) -> None:
    """`reserved_bytes` stand in for the optimizer's state, which does not exist yet."""
    with (
        _temporarily_on_device(model, precision, device),
        applied(model, precision_passes(precision, device), device),
        emulate_if_needed(precision.dtype, device),
    ):
        reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
        model.train()
        output = ModelOutput.parse(model(**_copied_to(inputs, device)))
        output.loss.backward()
        del reserved


@contextmanager
def _temporarily_on_device(model: nn.Module, precision: Precision, device: torch.device) -> Iterator[None]:
    """As the engine will hold it. Afterwards the model has its own tensors back, and no gradients."""
    own_parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    buffer_tables = [torch_internals.buffer_table(module) for module in model.modules()]
    own_buffers = [dict(table) for table in buffer_tables]
    try:
        for parameter, values in own_parameters:
            if precision.half_weights and values.is_floating_point():
                parameter.data = values.to(device, precision.dtype)
            else:
                parameter.data = values.to(device)
        for table in buffer_tables:
            table.update(_copied_to(table, device))
        yield
    finally:
        for parameter, values in own_parameters:
            parameter.grad = None
            parameter.data = values
        for table, buffers in zip(buffer_tables, own_buffers, strict=True):
            table.update(buffers)


def _copied_to(tensors: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return map_tensors(tensors, lambda tensor: tensor.to(device, copy=True))
