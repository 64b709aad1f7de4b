"""Moves whole weights out of a model that an engine holds, and into it."""

from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from ds_train.checkpoint.weights import Weights, plain_copy
from ds_train.engine.internals.partitions import is_sharded

Masters = dict[torch.Tensor, torch.Tensor]  # for each parameter, its fp32 master


def gather_weights(model: nn.Module, local_masters: Masters, sharded_masters: set[Any], *, keep: bool) -> Weights:
    """Collective: fp32 copies on the host, for the ranks that `keep` them. Tied names share one tensor.

    A parameter's exact values are its entry in `local_masters`, or are spread over the ranks if it is one of
    `sharded_masters`, or else are its own.
    """
    state = model.state_dict(keep_vars=True)
    distinct_tensors = dict.fromkeys(value for value in state.values() if isinstance(value, torch.Tensor))
    copies = {}
    for tensor in distinct_tensors:
        if tensor in sharded_masters:
            master = safe_get_full_fp32_param(tensor)
            if keep:
                copies[id(tensor)] = plain_copy(master)
        else:
            with _gathered(tensor):
                if keep:
                    copies[id(tensor)] = plain_copy(local_masters.get(tensor, tensor))
    if not keep:
        return {}
    # A module's extra state is not a tensor, and is taken as it is.
    return {name: copies.get(id(value), value) for name, value in state.items()}


def overwrite_weights(model: nn.Module, weights: Weights) -> None:
    """Collective. The masters are not changed, so the next optimizer step would undo this."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in weights and isinstance(tensor, torch.Tensor):
            with _gathered(tensor, modifier_rank=0):
                tensor.data.copy_(weights[name])


def rebuild_parameters(model: nn.Module, weights: Weights, device: torch.device) -> None:
    """Give the model new, plain parameters. The old ones may be half, empty, or views of the engine's buffers."""
    replacements: dict[int, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) not in replacements:  # tied parameters stay tied
            replacements[id(old)] = nn.Parameter(weights[name].to(device, copy=True), old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, replacements[id(old)])
    model.load_state_dict(weights)


def _gathered(tensor: torch.Tensor, modifier_rank: int | None = None) -> AbstractContextManager:
    """At stage 3 a parameter is whole only within this block."""
    return deepspeed.zero.GatheredParameters([tensor], modifier_rank=modifier_rank, enabled=is_sharded(tensor))
