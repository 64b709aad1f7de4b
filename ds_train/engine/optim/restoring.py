"""Loads saved state into a running optimizer, at any ZeRO stage and number of ranks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ds_train.checkpoint.storable import leaves, map_leaves
from ds_train.engine.internals.partitions import Partition
from ds_train.engine.optim.optimizers import optimizers_within
from ds_train.engine.saved_state import OptimizerState, SplitTensor

Shapes = dict[str, torch.Size]  # of the parameters that the optimizer steps, in its order


def restore_unsharded(optimizer: Optimizer, partitions: list[Partition], saved: OptimizerState) -> None:
    """Load saved state into the optimizer at stage 0, where each parameter gets back exactly what it had."""
    groups = _groups_by_master(optimizer)
    for partition in partitions:
        master = partition.master
        state = {}
        for key, value in saved.by_name.get(partition.name, {}).items():
            if isinstance(value, SplitTensor):
                value = value.read_whole(master.shape)
            state[key] = _placed(optimizer, groups[master], master, key, value)
        if state:
            optimizer.state[master] = state
    _restore_shared(optimizer, partitions, saved)


def restore_sharded(optimizer: Optimizer, partitions: list[Partition], saved: OptimizerState, shapes: Shapes) -> None:
    """Load saved state into the optimizer at stages 1 to 3. Each rank reads only its own partitions."""
    moment_keys = _moment_keys(saved, shapes)
    by_master = defaultdict(list)
    for partition in partitions:
        if saved.by_name.get(partition.name):  # a plain optimizer has none for a parameter that never had a gradient
            by_master[partition.master].append(partition)

    for master, members in by_master.items():
        # A master has one count of steps, and a parameter that sometimes had no gradient has counted fewer.
        fullest = max((saved.by_name[member.name] for member in members), key=_steps_counted)
        state = {}
        for key, value in fullest.items():
            if key in moment_keys:
                state[key] = _joined_moment(key, members, saved)
            else:
                state[key] = _placed(optimizer, optimizer.defaults, master, key, value)
        optimizer.state[master] = state
    _restore_shared(optimizer, partitions, saved)


def unshardable_key(saved: OptimizerState, shapes: Shapes) -> str | None:
    """Return a key of the saved state that ZeRO cannot shard, or None.

    It can shard state with one value for each element, or one for each tensor.
    """
    moment_keys = _moment_keys(saved, shapes)
    for name in shapes:
        for key, value in saved.by_name.get(name, {}).items():
            if key not in moment_keys and any(_is_array(leaf) for leaf in leaves(value)):
                return key
    return None


def has_own_format(optimizer: Optimizer) -> bool:
    """Return whether the optimizer overrides torch's `state_dict` or `load_state_dict`."""
    kind = type(optimizer)
    return kind.state_dict is not Optimizer.state_dict or kind.load_state_dict is not Optimizer.load_state_dict


def state_holder(optimizer: Optimizer) -> Optimizer:
    """Return the outermost of this optimizer and those it wraps that saves its state with torch's own methods.

    If there is none, return this optimizer.
    """
    for candidate in optimizers_within(optimizer):
        if not has_own_format(candidate):
            return candidate
    return optimizer


def load_own_format(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load a `state_dict` through the optimizer's own method, but keep its current parameter groups."""
    with _groups_kept(optimizer):
        optimizer.load_state_dict(map_leaves(state_dict, partial(_copy_if_tensor, None)))


@contextmanager
def _groups_kept(optimizer: Optimizer) -> Iterator[None]:
    """Put the optimizer's parameter groups back after the block.

    Loading would replace them with the saved ones, and a resumed run uses the settings that it is given now.
    """
    owners = [each for each in optimizers_within(optimizer) if "param_groups" in vars(each)]
    live_groups = [owner.param_groups for owner in owners]
    try:
        yield
    finally:
        for owner, groups in zip(owners, live_groups, strict=True):
            owner.param_groups = groups


def _groups_by_master(optimizer: Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
    """Return the parameter group of each tensor that the optimizer steps."""
    return {master: group for group in optimizer.param_groups for master in group["params"]}


def _restore_shared(optimizer: Optimizer, partitions: list[Partition], saved: OptimizerState) -> None:
    """Load the saved state that belongs to no single parameter."""
    device = next((partition.master.device for partition in partitions), None)
    optimizer.state.update(map_leaves(saved.shared, partial(_copy_if_tensor, device)))


def _moment_keys(saved: OptimizerState, shapes: Shapes) -> set[str]:
    """Return the keys of the state that has a value for each element of a parameter, such as Adam's `exp_avg`."""
    fitting = set()
    others = set()
    for name, shape in shapes.items():
        for key, value in saved.by_name.get(name, {}).items():
            if isinstance(value, SplitTensor):
                fitting.add(key)
            elif not isinstance(value, torch.Tensor) or value.shape != shape:
                others.add(key)
            elif value.dim() > 0:  # for a parameter that is itself a scalar, a count looks the same
                fitting.add(key)
    return fitting - others


def _joined_moment(key: str, members: list[Partition], saved: OptimizerState) -> torch.Tensor:
    """Assemble one kind of per-element state for a flat master, from the saved state of the parameters in it."""
    joined = None
    for member in members:
        values = saved.by_name[member.name].get(key)
        if values is None:
            continue
        if isinstance(values, torch.Tensor):
            values = SplitTensor([values.flatten()])
        if joined is None:
            joined = torch.zeros_like(member.master, dtype=values.parts[0].dtype)
        member.write(joined, values.read(member.start, member.count))
    assert joined is not None
    return joined


def _steps_counted(state: dict[str, Any]) -> float:
    """Return the step count in a parameter's optimizer state, or 0 if it has none."""
    return float(state.get("step", 0))


def _is_array(value: object) -> bool:
    """Return whether a value is a tensor with more than one element."""
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _placed(optimizer: Optimizer, options: dict[str, Any], master: torch.Tensor, key: str, value: Any) -> Any:
    """Return a copy of a saved piece of optimizer state, on the device where torch's own loading would put it."""
    if key != "step":
        return map_leaves(value, partial(_copy_if_tensor, master.device))
    if type(optimizer).__module__.startswith("torch."):
        value = torch.as_tensor(value, dtype=torch.float32)  # DeepSpeed's Adam, and old torch, count in an int
    if options.get("fused") or options.get("capturable"):
        return _copy_if_tensor(master.device, value)
    return _copy_if_tensor(torch.device("cpu"), value)


def _copy_if_tensor(device: torch.device | None, value: Any) -> Any:
    """Copy a tensor to the device, and return other values as they are.

    A saved tensor is mapped from a file that will be deleted.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().to(device=device, copy=True)
    return value
