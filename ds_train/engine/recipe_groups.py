"""`optim_groups`: options of the optimizer that differ by module."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ds_train.config.settings import GroupSettings
from ds_train.errors import UserError, one_line, unknown_name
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
    """torch takes any key and any value in a group. It checks only the options that an optimizer is made with."""
    if not groups:
        return
    known = optimizer.defaults.keys() - _NOT_FOR_ONE_GROUP
    kind: Any = type(optimizer)
    for group in groups:
        where = f"optim_groups: in the group of {group.match}"
        for name in group.options:
            if name not in known:
                raise unknown_name(f"{where}, option", name, known)
        options = {name: optimizer.defaults[name] for name in known & inspect.signature(kind).parameters.keys()}
        try:
            kind([nn.Parameter(torch.zeros(1))], **options | group.options)
        except (TypeError, ValueError, LookupError) as error:
            raise UserError(f"{where}, {kind.__name__} refuses {group.options}: {one_line(error)}") from error
