"""Runs a model in fp32, bf16 or fp16, also on a CPU without half-precision instructions.

startup/precision.py decides which precision a run gets.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ds_train.model.passes import Pass
from ds_train.task import map_tensors
from ds_train.utils import torch_internals
from ds_train.utils.patching import Patches
from ds_train.utils.torch_internals import AnyConvolution, NormWithStatistics

_LAYERS_THAT_NEED_ONE_DTYPE = (nn.Linear, AnyConvolution, nn.LayerNorm, nn.GroupNorm, NormWithStatistics, nn.RNNBase)
_SMALLEST_FP16_EPSILON = 1e-9  # one over its square root is about half of fp16's largest number

_aten = torch.ops.aten
_PRODUCTS = {op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.convolution, _aten.convolution_backward)}


@dataclass(frozen=True)
class Precision:
    """The number formats of a run. The optimizer always steps fp32 weights."""

    name: str
    dtype: torch.dtype  # of matrix products
    half_weights: bool = False  # the model holds weights of that dtype, and the engine their fp32 masters

    @property
    def scales_loss(self) -> bool:
        """Whether the loss must be scaled up. fp16's range is so small that gradients would underflow."""
        return self.dtype == torch.float16


FP32 = Precision("fp32", torch.float32)
BF16_AUTOCAST = Precision("bf16 autocast", torch.bfloat16)
BF16_WEIGHTS = Precision("bf16 weights", torch.bfloat16, half_weights=True)
FP16_AUTOCAST = Precision("fp16", torch.float16)
FP16_WEIGHTS = Precision("fp16", torch.float16, half_weights=True)


def precision_passes(precision: Precision, device: torch.device) -> list[Pass]:
    """Return the passes that make a model compute in this precision."""
    if precision == FP32:
        return []
    passes = [
        Pass("autocast", partial(_autocast_forward, precision.dtype, device)),
        Pass("recurrent layers outside autocast", _exempt_recurrent_layers),
    ]
    if precision.half_weights:
        passes.append(Pass("half-precision inputs", partial(_cast_layer_inputs, precision.dtype)))
    if precision == FP16_WEIGHTS:
        passes.append(Pass("LayerNorm within fp16's range", _raise_layer_norm_epsilon, cpu_only=True))
    return passes


def _autocast_forward(dtype: torch.dtype, device: torch.device, model: nn.Module, patches: Patches) -> None:
    """Make the model's forward run under autocast."""
    # Autocast is entered inside forward, because the engine turns off one that is entered around it.
    # Its cache would hand weights that were cast under no_grad to a later pass that needs gradients.
    autocast = torch.autocast(device.type, dtype, cache_enabled=False)
    patches.replace(model, "forward", autocast(model.forward))


def _exempt_recurrent_layers(model: nn.Module, patches: Patches) -> None:
    """Make recurrent layers run outside autocast.

    On a CPU, autocast hands them to oneDNN, which fails without half-precision instructions. On a GPU it may run them
    in fp16 even under bf16, where no loss is scaled.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            patches.wrap(layer, "forward", partial(_in_the_dtype_of_its_weights, layer))


def _in_the_dtype_of_its_weights(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a layer's forward outside autocast, with its input and its state cast to the type of its weights."""
    weight = next(layer.parameters())
    with torch.autocast(weight.device.type, enabled=False):
        return forward(*_cast_floats(args, weight.dtype), **_cast_floats(kwargs, weight.dtype))


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Return a recurrent layer's arguments in this type. They may hold a packed sequence."""
    if isinstance(value, nn.utils.rnn.PackedSequence | torch.Tensor):
        return value.to(dtype)
    if isinstance(value, dict):
        return {name: _cast_floats(item, dtype) for name, item in value.items()}
    return tuple(_cast_floats(item, dtype) for item in value) if isinstance(value, tuple | list) else value


def _cast_layer_inputs(dtype: torch.dtype, model: nn.Module, patches: Patches) -> None:
    """Make layers cast their inputs to the half-precision type of their weights, and cast BatchNorm's statistics.

    Otherwise fp32 values would reach them wherever autocast does not apply.
    """

    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(dtype)
        return value

    def cast_all(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(cast, inputs))

    for layer in model.modules():
        if isinstance(layer, _LAYERS_THAT_NEED_ONE_DTYPE):
            patches.enter_context(layer.register_forward_pre_hook(cast_all))
        if isinstance(layer, NormWithStatistics):
            _cast_statistics(layer, dtype)
            patches.callback(_cast_statistics, layer, torch.float32)


def _raise_layer_norm_epsilon(model: nn.Module, patches: Patches) -> None:
    """Raise LayerNorm's epsilon so that it works in fp16 on CPU.

    There torch keeps 1 / sqrt(variance + eps) in fp16, which overflows for a padded row of zeros.
    """
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm) and layer.eps < _SMALLEST_FP16_EPSILON:
            patches.replace(layer, "eps", _SMALLEST_FP16_EPSILON)


def _cast_statistics(layer: nn.Module, dtype: torch.dtype) -> None:
    """Cast a normalisation layer's running statistics to this type."""
    for buffer in layer.buffers(recurse=False):
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(dtype)


class ProductsThroughFp32(torch_internals.DispatchMode):
    """Computes half-precision matrix products in fp32 and rounds the result, as hardware does.

    torch's own fall-back for a CPU without the instructions is far slower.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in _PRODUCTS or args[0].dtype != self._dtype:
            return op(*args, **kwargs)
        result = op(*map_tensors(args, torch.Tensor.float), **kwargs)
        return map_tensors(result, lambda tensor: tensor.to(self._dtype))


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether this is a half-precision type on a CPU that has no instructions for it."""
    if dtype == torch.float32 or device.type != "cpu":
        return False
    if dtype == torch.bfloat16:
        return not torch_internals.cpu_has_bf16()
    return not torch_internals.cpu_has_fp16()


def emulate_if_needed(dtype: torch.dtype, device: torch.device) -> AbstractContextManager:
    """Return a context for a forward or backward, which emulates half precision if the CPU lacks it."""
    if is_emulated(dtype, device):
        return ProductsThroughFp32(dtype)
    return nullcontext()
