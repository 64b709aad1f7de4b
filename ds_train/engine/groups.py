"""An optimizer's parameter groups. They are the caller's own dicts, which schedulers and DeepSpeed write into."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ds_train.engine.optimizers import optimizers_within
from ds_train.patching import Patches

Group = dict[str, Any]


def options_of(group: Group) -> Group:
    """A copy of all but the parameters. Schedulers change a tensor in place, so that is copied too."""
    options = {}
    for key, value in group.items():
        if isinstance(value, torch.Tensor):
            options[key] = value.detach().clone()
        elif key != "params":
            options[key] = value
    return options


@contextmanager
def groups_returned_afterwards(optimizer: Optimizer) -> Iterator[None]:
    """Afterwards the dicts are as they came, fit for another run. The optimizer goes on with copies of them."""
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
    """Hides what DeepSpeed keeps no master for, and the groups that this leaves empty."""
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
    with _showing(optimizer, [group for group in optimizer.param_groups if group["params"]]):
        yield


def show_all_groups_to(scheduler: Any, optimizer: Optimizer, groups: list[Group], patches: Patches) -> None:
    """A scheduler knows the groups by their position, also those that are hidden from DeepSpeed."""
    if scheduler is not None and len(groups) != len(optimizer.param_groups):
        patches.wrap(scheduler, "step", partial(_call_showing, optimizer, groups))


def _call_showing(
    optimizer: Optimizer, groups: list[Group], method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _showing(optimizer, groups):
        return method(*args, **kwargs)


@contextmanager
def _showing(optimizer: Optimizer, groups: list[Group]) -> Iterator[None]:
    # In place, because a wrapper shares the list with the optimizer inside it.
    before = list(optimizer.param_groups)
    optimizer.param_groups[:] = groups
    try:
        yield
    finally:
        optimizer.param_groups[:] = before
