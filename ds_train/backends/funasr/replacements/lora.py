"""Places the update of FunASR's merged LoRA layer without a mask on the host, which costs a synchronization."""

from functools import partial
from typing import Any

import torch
from funasr.models.lora.layers import MergedLinear
from torch import Tensor, nn

from ds_train.backends.funasr.replacements.guard import stock_layers
from ds_train.utils.patching import Patches


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch the layers that have LoRA for some of their query, key and value."""
    for layer in stock_layers(model, [MergedLinear], "zero_pad"):
        patches.replace(layer, "zero_pad", partial(_among_zeros, layer))


def _among_zeros(layer: Any, update: Tensor) -> Tensor:
    """Return the update of the layer's whole output, with zeros for the parts that have no LoRA."""
    width = layer.out_features // len(layer.enable_lora)
    parts = iter(update.split(width, dim=-1))
    zeros = update.new_zeros(*update.shape[:-1], width)
    return torch.cat([next(parts) if has_lora else zeros for has_lora in layer.enable_lora], dim=-1)
