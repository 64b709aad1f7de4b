"""`optim_groups`: options of the optimizer that differ by module."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ds_train.config.settings import GroupSettings
from ds_train.errors import UserError, unknown_name
from ds_train.log import warn_once
from ds_train.model.parameters import matching_parameters, trained_parameters

_NOT_FOR_ONE_GROUP = {"fused", "foreach", "capturable", "differentiable"}


def parameter_groups(model: nn.Module, groups: Sequence[GroupSettings]) -> list[dict[str, Any]]:
    """The parameters that no pattern matches come first, because the first group's rate is the one that is logged."""
    remaining = trained_parameters(model)
    matched_groups = []
    for group in groups:
        matches = matching_parameters(model, group.match, "optim_groups: match")
        members = [parameter for parameter in remaining if parameter in matches]
        remaining = [parameter for parameter in remaining if parameter not in matches]
        if members:
            matched_groups.append({"params": members, **group.options})
        else:
            warn_once(
                f"optim_groups: match={group.match} has no effect: its tensors are frozen, or in an earlier group"
            )
    if not remaining:
        return matched_groups
    return [{"params": remaining}, *matched_groups]


def check_options(optimizer: Optimizer, groups: Sequence[GroupSettings]) -> None:
    """torch takes any key in a group, and ignores those that it does not know."""
    known = optimizer.defaults.keys() - _NOT_FOR_ONE_GROUP
    for group in groups:
        for name, value in group.options.items():
            if name not in known:
                raise unknown_name(f"optim_groups: in the group of {group.match}, option", name, known)
            default = optimizer.defaults[name]
            if _shape_of(value) != _shape_of(default) and default is not None:
                raise UserError(f"optim_groups: {name}={value!r} for {group.match} should be a value like {default!r}")


def _shape_of(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_shape_of(item) for item in value]
    return isinstance(value, int | float)
