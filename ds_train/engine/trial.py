"""One forward and backward on the unsharded model, which leaves no trace in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ds_train.config.zero import EngineConfig
from ds_train.engine import runtime
from ds_train.engine.emulation import fast_products
from ds_train.engine.precision import compute_dtype, mixed_precision
from ds_train.task import ModelOutput, map_tensors


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def model_state_bytes(model: nn.Module, config: EngineConfig, stage: int, ranks: int) -> tuple[float, float, float]:
    """Weights, gradients and optimizer state on one rank's device, for Adam."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    width = 2 if config.has_half_weights else 4
    masters = 4 if stage in (1, 2) or config.has_half_weights else 0
    shards = ranks if stage == 3 else 1
    optimizer = 0 if config.offloads else (8 + masters) * trained / (ranks if stage > 0 else 1)
    return width * total / shards, width * trained / shards, optimizer


def try_batch(model: nn.Module, config: EngineConfig, inputs: Mapping[str, Any], reserve: float = 0) -> None:
    """`reserve` stands in for the optimizer's state, which does not exist yet."""
    device = runtime.device()
    with (
        _scratch_copy(model, config, device),
        mixed_precision(model, config, device),
        fast_products(compute_dtype(config)),
    ):
        ballast = torch.empty(int(reserve), dtype=torch.uint8, device=device)
        model.train()
        ModelOutput.parse(model(**map_tensors(inputs, lambda tensor: tensor.to(device, copy=True)))).loss.backward()
        del ballast


@contextmanager
def _scratch_copy(model: nn.Module, config: EngineConfig, device: torch.device) -> Iterator[None]:
    parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    try:
        for parameter, values in parameters:
            is_cast = config.has_half_weights and values.is_floating_point()
            parameter.data = values.to(device, compute_dtype(config) if is_cast else values.dtype)
        for module, own in buffers:
            module._buffers.update(map_tensors(own, lambda tensor: tensor.to(device, copy=True)))
        yield
    finally:
        for parameter, values in parameters:
            parameter.grad = None
            parameter.data = values
        for module, own in buffers:
            module._buffers.update(own)
        runtime.empty_cache()
