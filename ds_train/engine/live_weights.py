"""Moves whole weights out of a model that an engine holds, and into it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from ds_train import distributed
from ds_train.checkpoint.weights import Weights, plain_copy
from ds_train.engine.internals.partitions import is_sharded, own_part
from ds_train.utils.log import log

Masters = dict[torch.Tensor, torch.Tensor]  # for each parameter, its fp32 master


class LiveWeight(NamedTuple):
    """An entry of a model's `state_dict`, under all its tied names. A module's extra state is not a tensor."""

    names: list[str]
    value: Any


def each_weight(model: nn.Module, local_masters: Masters, sharded_masters: set[Any]) -> Iterator[LiveWeight]:
    """Yield each entry of the model's `state_dict` with its exact values. All ranks must call it.

    A parameter's values come from `local_masters`, or are gathered from the ranks if it is in `sharded_masters`.
    Otherwise the parameter itself holds them.
    """
    state = model.state_dict(keep_vars=True)
    names_by_value = defaultdict(list)
    for name, value in state.items():
        names_by_value[id(value)].append(name)

    for names in names_by_value.values():
        value = state[names[0]]
        if not isinstance(value, torch.Tensor):
            yield LiveWeight(names, value)
        elif value in sharded_masters:
            yield LiveWeight(names, safe_get_full_fp32_param(value))
        else:
            with _gathered(value):
                yield LiveWeight(names, local_masters.get(value, value).detach())


def copy_to_host(weights: Iterable[LiveWeight], *, keep: bool) -> Weights:
    """Return fp32 copies of the weights on the CPU, by name. Tied names share a tensor.

    If `keep` is false, only take part in gathering them, and return an empty dict.
    """
    copies: Weights = {}
    for names, value in weights:  # every rank has to go through all, since they may be gathered
        if not keep:
            continue
        if isinstance(value, torch.Tensor):
            value = plain_copy(value)
        copies |= dict.fromkeys(names, value)
    return copies


def overwrite_weights(model: nn.Module, weights: Weights) -> None:
    """Copy these weights into the model's tensors.

    Separate fp32 masters are not changed, so the next optimizer step would undo this. All ranks must call it.
    """
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in weights and isinstance(tensor, torch.Tensor):
            with _gathered(tensor, modifier_rank=0):
                if distributed.is_master() or not is_sharded(tensor):  # the others need not read the file
                    tensor.data.copy_(weights[name])


class WeightSnapshot:
    """A copy on the CPU of this rank's part of the model's tensors, which can be put back later."""

    def __init__(self, model: nn.Module) -> None:
        tensors = [own_part(tensor) for tensor in (*model.parameters(), *model.buffers())]
        self._copies = [(tensor, tensor.data, tensor.data.to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        """Copy the saved values back into the model's tensors."""
        for tensor, data, values in self._copies:
            tensor.data = data.copy_(values)


def make_parameters_plain(
    model: nn.Module, weights: Weights, device: torch.device, own_attributes: dict[nn.Parameter, set[str]]
) -> None:
    """Turn the model's parameters back into ordinary fp32 tensors that hold these weights.

    The engine may have left them in half precision, empty, or as views of its buffers. They stay the same objects. A
    model that fits the device only in shards is left on the CPU.
    """
    for name, parameter in model.named_parameters():
        for attribute in vars(parameter).keys() - own_attributes.get(parameter, set()):
            delattr(parameter, attribute)
        parameter.grad = None
        parameter.data = weights[name].clone()  # it may be mapped from a file
    model.load_state_dict(weights)
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        model.cpu()
        log.warning("the whole model does not fit on the device, so it is handed back on the CPU")


def _gathered(tensor: torch.Tensor, modifier_rank: int | None = None) -> AbstractContextManager:
    """Return a context in which a parameter that stage 3 has sharded is whole."""
    return deepspeed.zero.GatheredParameters([tensor], modifier_rank=modifier_rank, enabled=is_sharded(tensor))
