"""Faster forms of torch's own layers. Only rounding changes, and dropout's random numbers.

`train_conf.fast=true` applies them all. By default a back end applies them only where it knows the surrounding code,
which may otherwise call `view` on a result of another layout, or differentiate twice.
"""

from collections.abc import Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from torch.nn import functional

from ds_train.model.passes import Pass
from ds_train.utils.patching import Patches

Layer = TypeVar("Layer", bound=nn.Module)

_MASK_OFFSETS = 2**20  # so many different masks a dropout layer can draw
_NARROWEST_FOR_ONEDNN = 256  # below this, the copies to its layout and back cost what it saves


def _stock_layers(model: nn.Module, kind: type[Layer]) -> Iterator[Layer]:
    """Yield the layers of exactly this class whose forward has not been replaced. Others may compute something else."""
    for layer in model.modules():
        if type(layer) is kind and "forward" not in vars(layer):
            yield layer


def _use_channels_last_conv2d(model: nn.Module, patches: Patches) -> None:
    """Make the model's 2-D convolutions run in the faster channels-last layout."""
    for layer in _stock_layers(model, nn.Conv2d):
        if layer.padding_mode == "zeros":
            patches.replace(layer, "forward", partial(_channels_last_conv2d, layer))


def _channels_last_conv2d(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """Compute a 2-D convolution with a channels-last copy of its weight."""
    # The parameter itself keeps its layout, which ZeRO's flat partitions rely on.
    weight = layer.weight.to(memory_format=torch.channels_last)
    return functional.conv2d(inputs, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _use_channels_last_conv1d(model: nn.Module, patches: Patches) -> None:
    """Make the model's grouped 1-D convolutions run in the faster channels-last layout."""
    for layer in _stock_layers(model, nn.Conv1d):
        if layer.groups > 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            patches.replace(layer, "forward", partial(channels_last_conv1d, layer, padding=layer.padding))


def channels_last_conv1d(layer: nn.Conv1d, inputs: torch.Tensor, padding: tuple[int, ...]) -> torch.Tensor:
    """Compute a 1-D convolution as a channels-last 2-D one, on an image of height one. Only images have that layout."""
    if inputs.dim() != 3:
        return nn.Conv1d.forward(layer, inputs)
    images = inputs.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    outputs = functional.conv2d(
        images,
        layer.weight.unsqueeze(2),
        layer.bias,
        stride=(1, *layer.stride),
        padding=(0, *padding),
        dilation=(1, *layer.dilation),
        groups=layer.groups,
    )
    return outputs.squeeze(2)


def _use_onednn_linear(model: nn.Module, patches: Patches) -> None:
    """Make wide linear layers run in oneDNN, on a CPU where that is faster than MKL."""
    if not is_mkl_slow():
        return
    for layer in _stock_layers(model, nn.Linear):
        if min(layer.in_features, layer.out_features) >= _NARROWEST_FOR_ONEDNN:
            patches.replace(layer, "forward", partial(_onednn_linear, layer))


def is_mkl_slow() -> bool:
    """Return whether this is an AMD processor with AVX-512.

    There MKL, with which torch multiplies fp32 matrices, has half of oneDNN's speed.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _onednn_linear(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """Compute a linear layer through oneDNN, or as usual if the input is not plain fp32."""
    is_fp32 = inputs.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_fp32 or inputs.numel() == 0 or torch.compiler.is_compiling():
        return nn.Linear.forward(layer, inputs)
    rows = inputs.reshape(-1, layer.in_features).to_mkldnn()
    outputs = torch.ops.aten.linear(rows, layer.weight, layer.bias).to_dense()  # stage 3 replaces `functional.linear`
    return outputs.view(*inputs.shape[:-1], layer.out_features)


def _use_pooled_dropout(model: nn.Module, patches: Patches) -> None:
    """Make the model's dropout layers cut their masks from a pool, instead of drawing them."""
    for layer in _stock_layers(model, nn.Dropout):
        if 0 < layer.p < 1:
            patches.replace(layer, "forward", partial(_pooled_dropout, layer))


def _pooled_dropout(layer: nn.Dropout, inputs: torch.Tensor) -> torch.Tensor:
    """Apply dropout with a mask that is cut at a random offset from one long, precomputed mask.

    Drawing a mask costs more than applying it.
    """
    if not layer.training:
        return inputs
    if torch.compiler.is_compiling():  # the offset would break the graph
        return nn.Dropout.forward(layer, inputs)
    size = inputs.numel()
    next_power_of_two = 1 << size.bit_length()  # so that a few pools serve all sizes
    pool = _mask_pool(layer.p, inputs.dtype, max(_MASK_OFFSETS, next_power_of_two))
    offset = int(torch.randint(_MASK_OFFSETS, ()))
    return inputs * pool.as_strided(inputs.shape, _dense_strides(inputs.shape), offset)


@lru_cache
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor of this shape."""
    return torch.empty(shape, device="meta").stride()


@cache
@torch.inference_mode(False)
def _mask_pool(rate: float, dtype: torch.dtype, longest_mask: int) -> torch.Tensor:
    """Return the long, scaled dropout mask from which masks are cut.

    It depends only on its arguments, so it is the same on every rank and after a resume.
    """
    draws = torch.rand(longest_mask + _MASK_OFFSETS, generator=torch.Generator().manual_seed(0))
    is_kept = draws.ge_(rate)
    return is_kept.div_(1 - rate).to(dtype)


CHANNELS_LAST_2D = Pass("channels-last 2-D convolutions", _use_channels_last_conv2d)
CHANNELS_LAST_1D = Pass("channels-last grouped 1-D convolutions", _use_channels_last_conv1d, cpu_only=True)
ONEDNN_LINEAR = Pass("wide linear layers in oneDNN", _use_onednn_linear, cpu_only=True)
FAST_LAYERS = (
    CHANNELS_LAST_2D,
    CHANNELS_LAST_1D,
    ONEDNN_LINEAR,
    Pass("dropout masks cut from a pool", _use_pooled_dropout, cpu_only=True),
)
