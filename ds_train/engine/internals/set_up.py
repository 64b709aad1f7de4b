"""Corrections to how DeepSpeed starts, and to what it leaves in a model."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from torch import nn

from ds_train import distributed
from ds_train.engine.internals.partitions import is_sharded
from ds_train.utils import patching, torch_internals

_STAGE_3_ATTRIBUTE = re.compile(r"_?ds_.*|applied_pre_backward.*|.*_(bwd_fn|parameters|params)")


def skip_shared_memory_op() -> None:
    """Stop DeepSpeed from compiling its shared-memory operator on CPU, which training does not use."""
    # Not `patching.replace`: DeepSpeed fills this table when it is first read, by probing every op with the compiler.
    compatible_ops = vars(deepspeed.ops).setdefault("__compatible_ops__", {})
    compatible_ops["deepspeed_shm_comm"] = False


def use_long_timeouts() -> None:
    """Make DeepSpeed create its process groups through `distributed.new_group`, so that they get our time-outs.

    NCCL's default is ten minutes.
    """
    patching.replace(deepspeed.comm.comm.cdb, "new_group", distributed.new_group)


def initialize(model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    """Call `deepspeed.initialize`, and return its engine.

    DeepSpeed is kept from replacing the optimizer or stepping it.
    """
    with patching.Patches() as patches:
        # With half weights at stage 0, DeepSpeed would take a step on zero gradients, to allocate the state.
        patches.replace(optimizer, "step", lambda: None)
        if isinstance(optimizer, torch.optim.Adagrad):
            # ZeRO makes a plain Adagrad from these, to take the place of any subclass.
            accepted = inspect.signature(torch.optim.Adagrad).parameters
            defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            patches.replace(optimizer, "defaults", defaults)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    if engine.zero_optimization_stage() > 0 and engine.optimizer.optimizer is not optimizer:
        optimizer.state.update(engine.optimizer.optimizer.state)
        patching.replace(engine.optimizer, "optimizer", optimizer)
    return engine


def share_masters_with_weights(engine: Any) -> None:
    """Make ZeRO's fp32 masters share memory with the weights, where both are fp32.

    Otherwise each rank would hold its partition twice.
    """
    zero = engine.optimizer
    stage = engine.zero_optimization_stage()
    if stage == 3:
        _share(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat)
    elif stage > 0 and not zero.cpu_offload:
        own_weights = [partitions[distributed.rank()] for partitions in zero.parallel_partitioned_bit16_groups]
        _share(zero.single_partition_of_fp32_groups, own_weights)
        zero._link_all_hp_params()  # its views would keep the old masters alive


def _share(masters: list[torch.Tensor], partitions: list[torch.Tensor]) -> None:
    """Point each master at the memory of its partition of the weights, if their type, device and shape agree."""
    for master, weights in zip(masters, partitions, strict=True):
        if (master.dtype, master.device, master.shape) == (weights.dtype, weights.device, weights.shape):
            master.data = weights.data


@contextmanager
def stage_3_attributes_removed_afterwards(model: nn.Module) -> Iterator[None]:
    """Remove the attributes that stage 3 has put on the modules, when the block ends.

    A later engine would pick them up.
    """
    own_attributes = [(module, set(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        if is_sharded(model):
            for module, own in own_attributes:
                torch_internals.reset_parameter_table(module)
                for name in vars(module).keys() - own:
                    if _STAGE_3_ATTRIBUTE.fullmatch(name):
                        delattr(module, name)
