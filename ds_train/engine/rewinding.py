"""A resume replays the schedule from its start. A caller's optimizer or scheduler may have been through it already."""

import copy
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from ds_train.engine.groups import options_of

# How each stood when its run began.
_first_states: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def rewind_optimizer(optimizer: Optimizer, *, is_resuming: bool) -> None:
    if not (is_resuming and optimizer in _first_states):
        _first_states[optimizer] = [options_of(group) for group in optimizer.param_groups]
        return
    for group, options in zip(optimizer.param_groups, _first_states[optimizer], strict=False):
        parameters = group["params"]
        group.clear()
        group.update(options_of(options), params=parameters)


def rewind_scheduler(scheduler: Any, *, is_resuming: bool) -> None:
    # There may be no scheduler, and one of the caller's own need not have a state that can be copied.
    with suppress(AttributeError, TypeError, NotImplementedError):
        if is_resuming and scheduler in _first_states:
            scheduler.load_state_dict(_copied(_first_states[scheduler]))
        else:
            _first_states[scheduler] = _copied(scheduler.state_dict())


def _copied(state: Any) -> Any:
    """Of the containers only: a scheduler replaces its values, and some of them are large objects of the caller's."""
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():
            copied[key] = _copied(value)
        return copied
    if isinstance(state, list):
        return [_copied(value) for value in state]
    return state
