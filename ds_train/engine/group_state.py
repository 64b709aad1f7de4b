"""State that an optimizer keeps in its groups, beside their settings, such as a count of steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ds_train.checkpoint.storable import Lost, from_storable, leaves, map_leaves, to_storable
from ds_train.engine.groups import Group, options_of


class GroupState:
    """Finds, saves and restores it. What `step` changes is state; the rest are settings, which a resume takes anew."""

    def __init__(self, optimizer: Optimizer, names: dict[nn.Parameter, str]) -> None:
        # A group goes by the name of its first parameter.
        self._groups = {names[group["params"][0]]: group for group in optimizer.param_groups}
        self._keys: dict[str, set[str]] = {name: set() for name in self._groups}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """To be entered around the optimizer's step."""
        before = {name: _frozen(self._settings(name)) for name in self._groups}
        yield
        for name, old in before.items():
            for key, value in self._settings(name).items():
                if key not in old or not _is_same(old[key], value):
                    self._keys[name].add(key)

    def state_dict(self) -> dict[str, Group]:
        saved = {}
        for name, keys in self._keys.items():
            if keys:
                saved[name] = {key: value for key, value in options_of(self._groups[name]).items() if key in keys}
        return to_storable(saved)

    def load_state_dict(self, saved: dict[str, Group], device: torch.device) -> None:
        for name, values in from_storable(saved).items():
            if name not in self._groups:
                continue
            for key, value in values.items():
                if not any(isinstance(leaf, Lost) for leaf in leaves(value)):
                    self._groups[name][key] = map_leaves(value, lambda leaf: _copy(leaf, device))
                    self._keys[name].add(key)

    def _settings(self, name: str) -> Group:
        not_settings = {"params", *self._keys[name]}
        return {key: value for key, value in self._groups[name].items() if key not in not_settings}


def _frozen(settings: Group) -> Group:
    return map_leaves(settings, lambda leaf: _copy(leaf, device=None))


def _copy(leaf: Any, device: torch.device | None) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to(device=device, copy=True)
    return leaf


def _is_same(old: Any, new: Any) -> bool:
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
