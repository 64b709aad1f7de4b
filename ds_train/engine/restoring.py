"""Puts a saved optimizer's state into a live one, at any ZeRO stage and world size."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ds_train.engine.internals.partitions import Partition
from ds_train.engine.saved_state import OptimizerState, SavedState, engine_record, is_moment


def reason_to_restart(optimizer: Optimizer, trained_names: set[str], saved: SavedState) -> str | None:
    """Why the saved state does not fit this optimizer, if it does not."""
    if saved.optimizer is None:
        return "the checkpoint holds no state for it"

    record = engine_record(saved.extras)
    kind = type(optimizer).__name__
    if "optimizer" in record:
        if record["optimizer"] != kind:
            return f"it was {record['optimizer']}, and is now {kind}"
    elif set(saved.optimizer.moments) != _moment_names(optimizer):  # another trainer's checkpoint names no kind
        return f"the checkpoint's state is not that of {kind}"

    unfrozen = trained_names - set(record.get("trained", trained_names))
    if unfrozen:
        return f"{len(unfrozen)} tensors are no longer frozen, such as {min(unfrozen)}"
    return None


def restore_optimizer(optimizer: Optimizer, partitions: list[Partition], saved: OptimizerState) -> None:
    """Each rank reads only its own partitions."""
    states: dict[torch.Tensor, dict[str, Any]] = {}
    for partition in partitions:
        if partition.master not in states:
            states[partition.master] = _state_with_zero_moments(optimizer, partition.master, saved)
        state = states[partition.master]
        for key, by_name in saved.moments.items():
            if partition.name in by_name:  # a plain optimizer has no state for a parameter that never had a gradient
                values = by_name[partition.name].read(partition.start, partition.count)
                partition.write(state[key], values)
    optimizer.state.update(states)


def _state_with_zero_moments(optimizer: Optimizer, master: torch.Tensor, saved: OptimizerState) -> dict[str, Any]:
    # torch's optimizers count steps in a tensor, which their fused kernels want on the device.
    is_from_torch = type(optimizer).__module__.startswith("torch.")
    counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    scalar_device = master.device if counts_on_device else "cpu"

    state = {}
    for key, value in saved.scalars.items():
        if is_from_torch or isinstance(value, torch.Tensor):
            state[key] = torch.as_tensor(value).to(scalar_device, torch.float32, copy=True)
        else:
            state[key] = value
    for key in saved.moments:
        state[key] = torch.zeros_like(master)
    return state


def _moment_names(optimizer: Optimizer) -> set[str]:
    """What this kind of optimizer keeps for each element, found by a step on a scratch parameter."""
    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters.keys() - {"fused", "foreach", "capturable"}
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}

    scratch = nn.Parameter(torch.zeros(2))
    scratch.grad = torch.ones(2)
    twin = kind([scratch], **options)
    twin.step()
    return {key for key, value in twin.state[scratch].items() if is_moment(value)}
