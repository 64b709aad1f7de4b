"""Trades that a recipe can ask for: rounding for speed (`fast`), and speed for memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ds_train.config.settings import TrainSettings
from ds_train.config.zero import EngineConfig, Precision
from ds_train.engine import runtime
from ds_train.engine.precision import replaced_forward
from ds_train.engine.recompute import recomputing
from ds_train.log import log


@contextmanager
def tuned(model: nn.Module, config: EngineConfig, settings: TrainSettings) -> Iterator[EngineConfig]:
    with ExitStack() as stack:
        if settings.fast:
            choices = _faster_layers(model, stack)
            if config.precision is Precision.FP32 and runtime.has_fast_bf16():
                config = replace(config, precision=Precision.BF16)
                choices.append("bf16 autocast")
            elif config.precision is Precision.FP32:
                choices.append("no bf16, for which this device has no instructions")
            log.info(f"fast: {'; '.join(choices)}")
        if settings.activation_checkpointing:
            stack.enter_context(recomputing(model))
        yield config


def _faster_layers(model: nn.Module, stack: ExitStack) -> list[str]:
    choices = {}
    for layer in model.modules():
        if "forward" in vars(layer):
            continue
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            forward, choice = partial(_channels_last_conv2d, layer), "channels-last convolutions"
        elif type(layer) is nn.Conv1d and layer.groups > 1 and layer.padding_mode == "zeros" and runtime.is_cpu():
            forward, choice = partial(_channels_last_conv1d, layer), "channels-last convolutions"
        elif type(layer) is nn.Dropout and 0 < layer.p < 1 and runtime.is_cpu():
            forward, choice = partial(_cheap_dropout, layer), "16-bit dropout masks"
        else:
            continue
        stack.enter_context(replaced_forward(layer, forward))
        choices[choice] = True
    return list(choices)


def _channels_last_conv2d(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    """The parameter itself keeps its layout, which ZeRO's flat partitions rely on."""
    weight = layer.weight.to(memory_format=torch.channels_last)
    return nn.functional.conv2d(inputs, weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _channels_last_conv1d(layer: nn.Conv1d, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dim() != 3 or isinstance(layer.padding, str):
        return nn.Conv1d.forward(layer, inputs)
    images = inputs.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    geometry = ((1, *layer.stride), (0, *layer.padding), (1, *layer.dilation))
    return nn.functional.conv2d(images, layer.weight.unsqueeze(2), layer.bias, *geometry, layer.groups).squeeze(2)


def _cheap_dropout(layer: nn.Dropout, inputs: torch.Tensor) -> torch.Tensor:
    """torch's CPU kernel draws 64 random bits for each element. Sixteen are enough."""
    if not layer.training:
        return inputs
    words = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: inputs.numel()].view(inputs.shape)
    dropped = min(round(layer.p * 2**16), 2**16 - 1)
    return inputs * (draws >= dropped - 2**15).to(inputs.dtype).mul_(2**16 / (2**16 - dropped))
