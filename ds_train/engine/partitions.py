"""Where each parameter's fp32 master lies in a live engine: to gather weights, and to restore state."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from ds_train import distributed
from ds_train.checkpoint.weights import Weights, plain_copy
from ds_train.engine.saved import OptimizerState

_STAGE_3_RECORD = re.compile(r"_?ds_.*|applied_pre_backward.*|.*_(bwd_fn|parameters|params)")


@dataclass(frozen=True)
class Partition:
    """`count` elements of a parameter from `start`, held in `master` from `offset`."""

    name: str
    start: int
    count: int
    master: torch.Tensor
    offset: int = 0

    def within(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Write the values to this partition's place in a tensor that is shaped like the master."""
        if tensor.dim() == 1:
            tensor.data[self.offset : self.offset + self.count] = values
        else:
            tensor.data.copy_(values.view(tensor.shape))


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def partitions(engine: Any, trained: dict[str, nn.Parameter]) -> Iterator[Partition]:
    """This rank's. `trained` is in the optimizer's order."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    names = {parameter: name for name, parameter in trained.items()}
    if stage == 0:
        masters = (master for group in inner_optimizer(engine).param_groups for master in group["params"])
        yield from (Partition(name, 0, master.numel(), master) for name, master in zip(trained, masters, strict=True))
    elif stage < 3:
        for group, master in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
            for parameter in group:
                if (mapping := parameter._hp_mapping) is not None:
                    part, place = mapping.lp_fragment_address, mapping.hp_fragment_address
                    yield Partition(names[parameter], part.start, part.numel, master, place.start)
    else:
        for name, sharded in dict[str, Any](trained).items():
            group, offset, size = zero.grad_position[zero.get_param_id(sharded)]
            start = size * distributed.rank()
            count = max(0, min(size, sharded.ds_numel - start))
            yield Partition(name, start, count, zero.fp32_partitioned_groups_flat[group], offset)


def restore_masters(parts: list[Partition], weights: Weights) -> None:
    """DeepSpeed makes its masters from the half weights, which have lost precision."""
    for part in parts:
        part.within(part.master, weights[part.name].flatten()[part.start : part.start + part.count])


def share_masters(engine: Any) -> None:
    """In fp32, stage 3 holds each partition twice: as the weights, and as their master. Make the two one."""
    zero = engine.optimizer
    for master, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True):
        if (master.dtype, master.device, master.shape) == (weights.dtype, weights.device, weights.shape):
            master.data = weights.data


def restore_optimizer(optimizer: torch.optim.Optimizer, parts: list[Partition], saved: OptimizerState) -> None:
    states: dict[torch.Tensor, dict[str, Any]] = {}
    for part in parts:
        if part.master not in states:
            states[part.master] = _blank_state(optimizer, part.master, saved)
        for key, by_name in saved.moments.items():
            if part.name in by_name:  # FunASR's optimizer has no state for a parameter that never had a gradient
                part.within(states[part.master][key], by_name[part.name].read(part.start, part.count))
    optimizer.state.update(states)


def _blank_state(optimizer: torch.optim.Optimizer, master: torch.Tensor, saved: OptimizerState) -> dict[str, Any]:
    device = master.device if optimizer.defaults.get("fused") or optimizer.defaults.get("capturable") else "cpu"
    scalars = {
        key: torch.as_tensor(value).to(device, torch.float32, copy=True)
        if isinstance(value, torch.Tensor) or type(optimizer).__module__.startswith("torch.")
        else value
        for key, value in saved.scalars.items()
    }
    return scalars | {key: torch.zeros_like(master) for key in saved.moments}


def gather_weights(engine: Any, trained: dict[str, nn.Parameter], *, keep: bool) -> Weights:
    """Collective: plain fp32 copies on the host, for the ranks that `keep` them. Tied names share one tensor."""
    stage = engine.zero_optimization_stage()
    masters: dict[torch.Tensor, torch.Tensor] = (
        {trained[part.name]: part.master for part in partitions(engine, trained)} if stage == 0 else {}
    )
    optimized = set(trained.values())
    copied = plain_copy if keep else lambda tensor: None
    copies: dict[int, Any] = {}
    state = engine.module.state_dict(keep_vars=True)
    for value in state.values():
        if id(value) in copies:
            continue
        if not isinstance(value, torch.Tensor):
            copies[id(value)] = value
        elif value in optimized and stage > 0 and (stage == 3 or value.dtype != torch.float32):
            copies[id(value)] = copied(safe_get_full_fp32_param(value))
        else:
            with deepspeed.zero.GatheredParameters([value], enabled=hasattr(value, "ds_id")):
                copies[id(value)] = copied(masters.get(value, value))
    return {name: copies[id(value)] for name, value in state.items()} if keep else {}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a parameter, with its first."""
    owners = {parameter: name for name, parameter in model.named_parameters()}
    pairs = model.named_parameters(remove_duplicate=False)
    return {name: owners[parameter] for name, parameter in pairs if owners[parameter] != name}


def forget_sharding(modules: list[tuple[nn.Module, set[str]]]) -> None:
    """Stage 3 leaves records on each module, which a later engine would pick up. The sets are their own names."""
    for module, own_attributes in modules:
        if "ds_id" in vars(module):
            module._parameters = dict(module._parameters.items())
            for name in filter(_STAGE_3_RECORD.fullmatch, vars(module).keys() - own_attributes):
                delattr(module, name)
