"""Merges FunASR's LoRA layers into the weights that they adapt, which gives a plain model."""

import copy
from typing import Any

import torch
from funasr.models.lora.layers import Linear, MergedLinear
from torch import nn
from torch.func import functional_call

from ds_train.checkpoint.weights import Weights, has_lora, require_matching_shapes
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import RunError, UserError

_SETTINGS = "lora_list lora_rank lora_alpha lora_dropout use_lora lora_conf lora_only lora_bias".split()
_TOLERANCE = 1e-4  # of the largest output


def plain_recipe(recipe: Recipe) -> Recipe:
    """Return a copy of the recipe without its LoRA settings, which builds the same model with plain layers."""
    plain = without_keys(copy.deepcopy(recipe), _SETTINGS)
    for section in ("encoder_conf", "decoder_conf", "audio_encoder_conf", "llm_conf"):
        if isinstance(plain.get(section), dict):
            plain[section] = without_keys(plain[section], _SETTINGS)
    return plain


def merged(model: nn.Module, tensors: Weights) -> Weights:
    """Return the tensors with each LoRA pair merged into the weight that it adapts.

    The model gives only the layers' shapes and scales. Each merged layer is checked against its original.
    """
    require_matching_shapes(model, tensors)
    plain = dict(tensors)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear | MergedLinear) and hasattr(layer, "lora_A"):
            own = {key: tensors[f"{name}.{key}"].float() for key in layer.state_dict()}
            weight = own["weight"] + _weight_delta(layer, own["lora_A"], own["lora_B"])
            _require_same_outputs(name, layer, own, weight)
            plain[f"{name}.weight"] = weight
            del plain[f"{name}.lora_A"], plain[f"{name}.lora_B"]
    if has_lora(plain):
        raise UserError(
            f"the LoRA of {type(model).__name__} cannot be merged: only FunASR's own LoRA layers can be, "
            "such as those of Paraformer and Fun-ASR-Nano"
        )
    return plain


def _weight_delta(layer: Any, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Return the scaled product of a layer's LoRA matrices, which is to be added to its weight.

    A `MergedLinear` is several projections in one, such as query, key and value, and adapts only some of them.
    """
    adapted = getattr(layer, "enable_lora", [True])
    pairs = zip(up.chunk(sum(adapted)), down.chunk(sum(adapted)), strict=True)
    products = torch.stack([one_up @ one_down for one_up, one_down in pairs])

    delta = torch.zeros(len(adapted), *products.shape[1:])
    delta[torch.tensor(adapted)] = products * layer.scaling
    return delta.flatten(0, 1)


def _require_same_outputs(name: str, layer: Any, own: Weights, weight: torch.Tensor) -> None:
    """Raise a RunError unless the merged weight gives the LoRA layer's outputs on a random input."""
    inputs = torch.randn(1, 4, layer.in_features, generator=torch.Generator().manual_seed(0))
    layer.train(False)  # not `eval()`, which makes FunASR's layers merge themselves, and incorrectly
    before = functional_call(layer, own, inputs)
    after = nn.functional.linear(inputs, weight, own.get("bias"))
    if not (after - before).abs().max() <= _TOLERANCE * before.abs().max():
        raise RunError(f"{name} gives other outputs once its LoRA is merged, so nothing was exported")
