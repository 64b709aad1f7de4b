"""One forward and backward on the unsharded model, which leaves no trace in it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ds_train.model.emulation import emulate_if_needed
from ds_train.model.passes import applied
from ds_train.model.precision import Precision, precision_passes
from ds_train.model.snapshot import on_device_and_back
from ds_train.task import ModelOutput, map_tensors


def try_batch(
    model: nn.Module, inputs: Mapping[str, Any], precision: Precision, device: torch.device, reserved_bytes: int
) -> None:
    """`reserved_bytes` stand in for the optimizer's state, which does not exist yet."""
    with (
        on_device_and_back(model, precision, device),
        applied(model, precision_passes(precision, device), device),
        emulate_if_needed(precision.dtype, device),
    ):
        reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
        model.train()
        output = ModelOutput.parse(model(**_copied_to(inputs, device)))
        output.loss.backward()
        del reserved


def _copied_to(tensors: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return map_tensors(tensors, lambda tensor: tensor.to(device, copy=True))
