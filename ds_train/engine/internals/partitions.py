"""Finds where each parameter's fp32 master copy lies in a running engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ds_train import distributed


@dataclass(frozen=True)
class Partition:
    """The part of one parameter that this rank's optimizer steps.

    `master` is the tensor that the optimizer knows. Under ZeRO it is flat, and holds parts of many parameters.
    """

    name: str
    start: int  # within the flattened parameter
    count: int
    master: torch.Tensor
    offset: int = 0  # within the master

    def write(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Copy `values` to this partition's place in `target`, which is the master or optimizer state of its shape."""
        if target.dim() == 1:
            target.data[self.offset : self.offset + self.count] = values
        else:
            target.data.copy_(values.view(target.shape))


def is_sharded(value: torch.Tensor | nn.Module) -> bool:
    """Return whether ZeRO stage 3 has taken over this parameter or module."""
    return "ds_id" in vars(value)


def own_part(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a parameter, or the whole tensor if it is not sharded."""
    if is_sharded(tensor):
        return tensor.ds_tensor
    return tensor


def find_partitions(engine: Any, optimizer: torch.optim.Optimizer, trained: dict[str, nn.Parameter]) -> list[Partition]:
    """Return the parts of the parameters that this rank's optimizer steps. `trained` is in the optimizer's order."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return list(_unsharded(optimizer, trained))
    if stage == 3:
        return list(_at_stage_3(engine.optimizer, trained))
    return list(_at_stages_1_and_2(engine.optimizer, trained))


def _unsharded(optimizer: torch.optim.Optimizer, trained: dict[str, nn.Parameter]) -> Iterator[Partition]:
    """Yield a partition for each whole parameter, as stage 0 holds them."""
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    for name, master in zip(trained, masters, strict=True):
        yield Partition(name, start=0, count=master.numel(), master=master)


def _at_stages_1_and_2(zero: Any, trained: dict[str, nn.Parameter]) -> Iterator[Partition]:
    """Yield this rank's partitions at stages 1 and 2.

    A group's parameters lie end to end, and each rank has one stretch of them.
    """
    names = {parameter: name for name, parameter in trained.items()}
    for group, master in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
        for parameter in group:
            mapping = parameter._hp_mapping
            if mapping is None:
                continue  # all of it is on other ranks
            in_parameter = mapping.lp_fragment_address
            in_master = mapping.hp_fragment_address
            yield Partition(names[parameter], in_parameter.start, in_parameter.numel, master, in_master.start)


def _at_stage_3(zero: Any, trained: dict[str, Any]) -> Iterator[Partition]:
    """Yield this rank's partitions at stage 3, where each rank has an equal, padded part of every parameter."""
    for name, parameter in trained.items():
        group, offset, padded_count = zero.grad_position[zero.get_param_id(parameter)]
        start = padded_count * distributed.rank()
        count = max(0, min(padded_count, parameter.ds_numel - start))
        yield Partition(name, start, count, zero.fp32_partitioned_groups_flat[group], offset)
