"""Runs a model's forward in the configured precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from ds_train.config.zero import EngineConfig, Precision
from ds_train.engine.forwards import replaced_forward

_DTYPES = {Precision.BF16: torch.bfloat16, Precision.BF16_WEIGHTS: torch.bfloat16, Precision.FP16: torch.float16}
_LAYERS_THAT_NEED_ONE_DTYPE = (nn.Linear, _ConvNd, nn.LayerNorm, nn.GroupNorm, _NormBase, nn.RNNBase)


def compute_dtype(config: EngineConfig) -> torch.dtype:
    return _DTYPES.get(config.precision, torch.float32)


@contextmanager
def mixed_precision(model: nn.Module, config: EngineConfig, device: torch.device) -> Iterator[None]:
    dtype = compute_dtype(config)
    with ExitStack() as stack:
        if dtype != torch.float32:
            # Autocast is entered inside forward, because the engine turns off one that is entered around it.
            # Its cache would hand weights that were cast under no_grad to a later pass that needs gradients.
            autocast = torch.autocast(device.type, dtype, cache_enabled=False)
            stack.enter_context(replaced_forward(model, autocast(model.forward)))
        for layer in model.modules() if dtype != torch.float32 and device.type == "cpu" else ():
            if isinstance(layer, nn.RNNBase):
                stack.enter_context(replaced_forward(layer, partial(_without_autocast, layer, layer.forward)))
        for layer in model.modules() if config.has_half_weights else ():
            if isinstance(layer, _LAYERS_THAT_NEED_ONE_DTYPE):
                stack.enter_context(_half_layer(layer, dtype))
        yield


def _without_autocast(layer: nn.Module, forward: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Autocast hands a recurrent layer to oneDNN, which fails on a CPU without half-precision instructions."""
    with torch.autocast("cpu", enabled=False):
        return forward(inputs.to(next(layer.parameters()).dtype), *args, **kwargs)


@contextmanager
def _half_layer(layer: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Where a model leaves autocast, or autocast does not cover a layer, fp32 values would meet half weights."""

    def cast(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in inputs)

    def cast_statistics(to: torch.dtype) -> None:
        for buffer in layer.buffers(recurse=False) if isinstance(layer, _NormBase) else ():
            if buffer.is_floating_point():
                buffer.data = buffer.data.to(to)

    cast_statistics(dtype)
    try:
        with layer.register_forward_pre_hook(cast):
            yield
    finally:
        cast_statistics(torch.float32)
