"""Looks after an optimizer's parameter groups, which are the caller's own dicts.

Schedulers and DeepSpeed write into them, and some optimizers keep state there. This module hides groups from DeepSpeed,
saves that state, and puts the groups back as they were for a resume or a second run.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from ds_train.checkpoint.storable import Lost, from_storable, leaves, map_leaves, to_storable
from ds_train.engine.optim.optimizers import optimizers_within
from ds_train.utils.patching import Patches

Group = dict[str, Any]


# How each stood when its run began.
_first_states: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def options_of(group: Group) -> Group:
    """Return a copy of a parameter group without `params`. Tensors are cloned, as schedulers change them in place."""
    options = {}
    for key, value in group.items():
        if isinstance(value, torch.Tensor):
            options[key] = value.detach().clone()
        elif key != "params":
            options[key] = value
    return options


@contextmanager
def groups_returned_afterwards(optimizer: Optimizer) -> Iterator[None]:
    """Reset the original parameter group dicts after the block to what they held at its start.

    The caller may build another run's optimizer from those dicts. This optimizer gets copies with the last values.
    """
    given = [(group, dict(group), options_of(group)) for group in optimizer.param_groups]
    try:
        yield
    finally:
        copies = {id(group): options_of(group) | {"params": list(entries["params"])} for group, entries, _ in given}
        for holder in optimizers_within(optimizer):
            holder.param_groups[:] = [copies.get(id(group), group) for group in holder.param_groups]
        for group, entries, values in given:
            group.clear()
            group.update(entries)
            for key, value in values.items():
                if isinstance(value, torch.Tensor):
                    group[key].detach().copy_(value)


@contextmanager
def only_trainable_parameters(optimizer: Optimizer) -> Iterator[None]:
    """Hide frozen and empty parameters from the optimizer inside the block, and any groups left empty."""
    groups = list(optimizer.param_groups)
    members = [group["params"] for group in groups]
    for group in groups:
        group["params"] = [tensor for tensor in group["params"] if tensor.requires_grad and tensor.numel() > 0]
    try:
        with empty_groups_hidden(optimizer):
            yield
    finally:
        for group, parameters in zip(groups, members, strict=True):
            group["params"] = parameters


@contextmanager
def empty_groups_hidden(optimizer: Optimizer) -> Iterator[None]:
    """Hide the groups that have no parameters from the optimizer inside the block."""
    with _showing(optimizer, [group for group in optimizer.param_groups if group["params"]]):
        yield


def show_all_groups_to(scheduler: Any, optimizer: Optimizer, groups: list[Group], patches: Patches) -> None:
    """Let the scheduler see all parameter groups when it steps, also the hidden ones. It knows them by position."""
    if scheduler is not None and len(groups) != len(optimizer.param_groups):
        patches.wrap(scheduler, "step", partial(_call_showing, optimizer, groups))


def _call_showing(
    optimizer: Optimizer, groups: list[Group], method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call a method while the optimizer has exactly these parameter groups."""
    with _showing(optimizer, groups):
        return method(*args, **kwargs)


@contextmanager
def _showing(optimizer: Optimizer, groups: list[Group]) -> Iterator[None]:
    """Give the optimizer exactly these parameter groups inside the block."""
    # In place, because a wrapper shares the list with the optimizer inside it.
    before = list(optimizer.param_groups)
    optimizer.param_groups[:] = groups
    try:
        yield
    finally:
        optimizer.param_groups[:] = before


class GroupState:
    """Finds, saves and restores state that an optimizer keeps in its groups, such as a count of steps.

    An entry that `step` changes is state. The others are settings, which a resumed run takes from its command.
    """

    def __init__(self, optimizer: Optimizer, names: dict[nn.Parameter, str]) -> None:
        # A group goes by the name of its first parameter.
        self._groups = {names[group["params"][0]]: group for group in optimizer.param_groups}
        self._keys: dict[str, set[str]] = {name: set() for name in self._groups}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note which entries of the groups change inside the block. Enter it around the optimizer's step."""
        before = {name: _with_tensors_cloned(self._settings(name)) for name in self._groups}
        yield
        for name, old in before.items():
            for key, value in self._settings(name).items():
                if key not in old or not _is_same(old[key], value):
                    self._keys[name].add(key)

    def state_dict(self) -> dict[str, Group]:
        """Return the groups' state entries, in a form that a checkpoint can hold."""
        saved = {}
        for name, keys in self._keys.items():
            if keys:
                saved[name] = {key: value for key, value in options_of(self._groups[name]).items() if key in keys}
        return to_storable(saved)

    def load_state_dict(self, saved: dict[str, Group], device: torch.device) -> None:
        """Write saved state entries back into the groups, with their tensors on this device."""
        for name, values in from_storable(saved).items():
            if name not in self._groups:
                continue
            for key, value in values.items():
                if not any(isinstance(leaf, Lost) for leaf in leaves(value)):
                    self._groups[name][key] = map_leaves(value, lambda leaf: _copy(leaf, device))
                    self._keys[name].add(key)

    def _settings(self, name: str) -> Group:
        """Return a group's entries that are not known to be state."""
        not_settings = {"params", *self._keys[name]}
        return {key: value for key, value in self._groups[name].items() if key not in not_settings}


def _with_tensors_cloned(settings: Group) -> Group:
    """Return a copy of a group's entries in which tensors are cloned."""
    return map_leaves(settings, lambda leaf: _copy(leaf, device=None))


def _copy(leaf: Any, device: torch.device | None) -> Any:
    """Copy a tensor to the device, and return any other value as it is."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to(device=device, copy=True)
    return leaf


def _is_same(old: Any, new: Any) -> bool:
    """Return whether two nested values have the same leaves: equal tensors or numbers, or else the same objects."""
    old_leaves = list(leaves(old))
    new_leaves = list(leaves(new))
    if len(old_leaves) != len(new_leaves):
        return False
    for one, other in zip(old_leaves, new_leaves, strict=True):
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            if not torch.equal(one, other.to(one.device)):
                return False
        elif one is not other and not (isinstance(one, int | float) and type(one) is type(other) and one == other):
            return False
    return True


def rewind_optimizer(optimizer: Optimizer, *, is_resuming: bool) -> None:
    """Remember the optimizer's group options at a run's start, or restore them when the same object resumes.

    A resume replays the schedule from its start, and the caller's optimizer may have been through it already.
    """
    if not (is_resuming and optimizer in _first_states):
        _first_states[optimizer] = [options_of(group) for group in optimizer.param_groups]
        return
    for group, options in zip(optimizer.param_groups, _first_states[optimizer], strict=False):
        parameters = group["params"]
        group.clear()
        group.update(options_of(options), params=parameters)


def rewind_scheduler(scheduler: Any, *, is_resuming: bool) -> None:
    """Remember the scheduler's state at a run's start, or restore it when the same object resumes."""
    # There may be no scheduler, and one of the caller's own need not have a state that can be copied.
    with suppress(AttributeError, TypeError, NotImplementedError):
        if is_resuming and scheduler in _first_states:
            scheduler.load_state_dict(_copy_containers(_first_states[scheduler]))
        else:
            _first_states[scheduler] = _copy_containers(scheduler.state_dict())


def _copy_containers(state: Any) -> Any:
    """Copy nested dicts and lists, but not the values in them, which may be large objects of the caller's."""
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():
            copied[key] = _copy_containers(value)
        return copied
    if isinstance(state, list):
        return [_copy_containers(value) for value in state]
    return state
