"""Moves whole weights out of a model that an engine holds, and into it."""

from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from ds_train.checkpoint.weights import Weights, plain_copy
from ds_train.engine.internals.partitions import is_sharded, own_part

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


class WeightSnapshot:
    """A copy, on the host, of what this rank holds of the model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        tensors = [own_part(tensor) for tensor in (*model.parameters(), *model.buffers())]
        self._copies = [(tensor, tensor.data, tensor.data.to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        for tensor, data, values in self._copies:
            tensor.data = data.copy_(values)


def make_parameters_plain(
    model: nn.Module, weights: Weights, device: torch.device, own_attributes: dict[nn.Parameter, set[str]]
) -> None:
    """They may be half, empty, or views of the engine's buffers. They stay the objects that the caller knows."""
    for name, parameter in model.named_parameters():
        for attribute in vars(parameter).keys() - own_attributes.get(parameter, set()):
            delattr(parameter, attribute)
        parameter.grad = None
        parameter.data = weights[name].to(device, copy=True)
    model.load_state_dict(weights)


def _gathered(tensor: torch.Tensor, modifier_rank: int | None = None) -> AbstractContextManager:
    """At stage 3 a parameter is whole only within this block."""
    return deepspeed.zero.GatheredParameters([tensor], modifier_rank=modifier_rank, enabled=is_sharded(tensor))
