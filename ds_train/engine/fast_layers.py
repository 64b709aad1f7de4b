"""Faster forwards for some of torch's layers. Each computes what the layer does, with other rounding or draws."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_MASK_OFFSETS = 2**20  # so many different masks a dropout layer can draw
_PATCHES_AT_ONCE = 1024  # few enough to stay in the CPU's cache


def faster_forward(layer: nn.Module, *, on_cpu: bool) -> tuple[Callable[..., torch.Tensor], str] | None:
    """The replacement for the layer's forward, and its name in the log."""
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
        if on_cpu and _has_slow_weight_gradient(layer):
            return partial(_conv2d_by_patches, layer), "convolution gradients as matrix products"
        return partial(_channels_last_conv2d, layer), "channels-last convolutions"
    if on_cpu and type(layer) is nn.Conv1d and layer.groups > 1 and layer.padding_mode == "zeros":
        return partial(_channels_last_conv1d, layer), "channels-last convolutions"
    if on_cpu and type(layer) is nn.Dropout and 0 < layer.p < 1:
        return partial(_pooled_dropout, layer), "dropout masks cut from a pool"
    return None


def _channels_last_conv2d(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """The parameter itself keeps its layout, which ZeRO's flat partitions rely on."""
    weight = layer.weight.to(memory_format=torch.channels_last)
    return functional.conv2d(inputs, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _channels_last_conv1d(layer: nn.Conv1d, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dim() != 3 or isinstance(layer.padding, str):
        return nn.Conv1d.forward(layer, inputs)
    images = inputs.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    geometry = ((1, *layer.stride), (0, *layer.padding), (1, *layer.dilation))
    return functional.conv2d(images, layer.weight.unsqueeze(2), layer.bias, *geometry, layer.groups).squeeze(2)


def _has_slow_weight_gradient(layer: nn.Conv2d) -> bool:
    """With AVX2, oneDNN's is about half as fast as a matrix product, on the layers that subsample speech."""
    is_plain = layer.groups == 1 and layer.padding == (0, 0) and layer.dilation == (1, 1)
    return is_plain and layer.in_channels >= 16 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _conv2d_by_patches(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dim() != 4 or inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return _channels_last_conv2d(layer, inputs)
    images = inputs.contiguous(memory_format=torch.channels_last)
    return _ConvByPatches.apply(images, layer.weight, layer.bias, layer.stride)


class _ConvByPatches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any) -> torch.Tensor:
        ctx.save_for_backward(images, weight)
        ctx.stride = stride
        return functional.conv2d(images, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (images, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        geometry = (ctx.stride, (0, 0), (1, 1), False, (0, 0), 1)
        of_images, *_ = torch.ops.aten.convolution_backward(
            gradient, images, weight, None, *geometry, (needs[0], False, False)
        )
        of_weight = _weight_gradient(images, gradient, weight.shape, ctx.stride) if needs[1] else None
        return of_images, of_weight, gradient.sum((0, 2, 3)) if needs[2] else None, None


def _weight_gradient(images: torch.Tensor, gradient: torch.Tensor, shape: torch.Size, stride: Any) -> torch.Tensor:
    """The sum, over the output's positions, of the gradient there times the patch of the input under it."""
    outputs, inputs, height, width = shape
    patches = images.unfold(2, height, stride[0]).unfold(3, width, stride[1]).permute(0, 2, 3, 4, 5, 1)
    rows = max(1, _PATCHES_AT_ONCE // gradient.shape[3])
    total = images.new_zeros(outputs, height * width * inputs)
    for of_image, its_gradient in zip(patches, gradient.permute(0, 2, 3, 1), strict=True):
        for patch, factor in zip(of_image.split(rows), its_gradient.split(rows), strict=True):
            total.addmm_(factor.reshape(-1, outputs).T, patch.reshape(-1, total.shape[1]))
    return total.view(outputs, height, width, inputs).permute(0, 3, 1, 2).contiguous()


def _pooled_dropout(layer: nn.Dropout, inputs: torch.Tensor) -> torch.Tensor:
    """Drawing a mask costs more than applying it. So one number is drawn: where to cut it from a long one."""
    if not layer.training:
        return inputs
    size = inputs.numel()
    pool = _mask_pool(layer.p, inputs.dtype, max(_MASK_OFFSETS, 1 << size.bit_length()))
    offset = int(torch.randint(_MASK_OFFSETS, ()))
    return inputs * pool[offset : offset + size].view(inputs.shape)


@cache
@torch.inference_mode(False)
def _mask_pool(rate: float, dtype: torch.dtype, longest_mask: int) -> torch.Tensor:
    """It depends on its arguments alone, so it is the same on every rank and after a resume."""
    draws = torch.rand(longest_mask + _MASK_OFFSETS, generator=torch.Generator().manual_seed(0))
    return draws.ge_(rate).div_(1 - rate).to(dtype)
