"""The hook interface, and the list that calls it."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import hydra

from ds_train import distributed
from ds_train.hooks import state as hook_state
from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log, warn_once

# A recipe may give these for any hook.
_COMMON_OPTIONS = ("priority", "interval")


class Hook:
    """An observer of a run, which the trainer calls at each event. Subclass it, and override the events you need."""

    priority: int = 50  # lower runs first
    interval: int = 1  # step events fire on every `interval`-th optimizer step
    every_rank: bool = False  # by default a hook runs on rank 0 alone

    def before_train(self, run: Run) -> None: ...

    def after_train(self, run: Run, result: RunResult) -> None: ...

    def before_epoch(self, run: Run) -> None: ...

    def after_epoch(self, run: Run, report: EpochReport) -> None: ...

    def before_step(self, run: Run) -> None: ...

    def after_step(self, run: Run, report: StepReport) -> None: ...

    def before_validation(self, run: Run) -> None: ...

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Once for each validation set."""

    def before_save(self, run: Run) -> None: ...

    def after_save(self, run: Run, report: SaveReport) -> None:
        """When the save is on disk, which may be a few steps later."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in each checkpoint: numbers, text, tensors and arrays, in dicts, lists, tuples and sets."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `before_train`, when a run resumes."""

    def close(self) -> None:
        """Called last: also after an error, and for a run that was already finished."""


class Hooks:
    """The hooks that run on this rank, in order of priority. The trainer sends its events through it."""

    def __init__(self, hooks: Iterable[Hook], run: Run) -> None:
        self._run = run
        self._hooks: dict[str, Hook] = {}
        for hook in sorted(hooks, key=lambda hook: hook.priority):
            if hook.interval < 1:
                raise UserError(f"{type(hook).__name__}.interval must be at least 1")
            # A checkpoint keeps the hook's state under this name, so two hooks of one class must differ in it.
            name = f"{distributed.rank()}/{type(hook).__name__}"
            while name in self._hooks:
                name += "+"
            if hook.every_rank or distributed.is_master():
                self._hooks[name] = hook

    def emit(self, event: str, *report: object, step: int = 0) -> None:
        """Call the method named `event` on each hook. Without a `step`, no hook's interval holds it back."""
        for hook in self._hooks.values():
            if step % hook.interval == 0:
                getattr(hook, event)(self._run, *report)

    def state_dict(self) -> dict[str, Any]:
        """This rank's states, for a save. Their names start with the rank."""
        return _encode_all({name: hook.state_dict() for name, hook in self._hooks.items()})

    def snapshot(self) -> dict[str, Any]:
        """As `state_dict`, for a save that may never come."""
        return _encode_all(self._states_so_far())

    def may_swap_weights(self) -> bool:
        """Whether a user's hook acts before a validation, as one does that validates a moving average."""
        for hook in self._hooks.values():
            module = getattr(hook.before_validation, "__module__", None) or ""
            if not module.startswith("ds_train."):
                return True
        return False

    def check_states(self) -> None:
        """Before the first step, so that no work is lost to a state that cannot be stored."""
        for name, state in self._states_so_far().items():
            try:
                hook_state.encode(state, _class_name(name))
            except TypeError as error:
                raise UserError(f"{error}. Use numbers, text, tensors and arrays, in dicts and lists.") from error

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, hook in self._hooks.items():
            if name in states:
                hook.load_state_dict(hook_state.decode(states[name]))

    def close(self) -> None:
        """One that fails does not keep the others open."""
        with ExitStack() as closing:
            for hook in reversed(self._hooks.values()):
                closing.callback(hook.close)

    def close_unused(self) -> None:
        """For a run with nothing left to do. A hook may count on `before_train`, so its failure is only a warning."""
        for hook in self._hooks.values():
            try:
                hook.close()
            except Exception as error:
                log.warning(f"{type(hook).__name__}.close failed, in a run that did not train: {one_line(error)}")

    def _states_so_far(self) -> dict[str, Any]:
        states = {}
        for name, hook in self._hooks.items():
            with suppress(Exception):  # a hook may have no state before its first step, or its first validation
                states[name] = hook.state_dict()
        return states


def _encode_all(states: Mapping[str, Any]) -> dict[str, Any]:
    """The run's weights are worth more than a hook's state, so one that cannot be stored is left out."""
    encoded = {}
    for name, state in states.items():
        try:
            if state:
                encoded[name] = hook_state.encode(state, _class_name(name))
        except TypeError as error:
            warn_once(f"{error}. That hook's state is not saved, and a resumed run will not give it back.")
    return encoded


def _class_name(name: str) -> str:
    return name.partition("/")[2].rstrip("+")


def hook_from_recipe(entry: Mapping[str, Any]) -> Hook:
    """Build a hook from an entry of `train_conf.hooks`.

    `priority` and `interval` are set on the hook afterwards, so its class need not take them.
    """
    arguments = {key: value for key, value in entry.items() if key not in _COMMON_OPTIONS}
    try:
        hook = hydra.utils.instantiate(arguments, _convert_="all")
    except hydra.errors.HydraException as error:
        raise UserError(f"train_conf.hooks: {one_line(error.__cause__ or error)}") from error
    if not isinstance(hook, Hook):
        raise UserError(f"train_conf.hooks: {dict(entry)} needs a _target_ that names a subclass of ds_train.Hook")

    common_options = entry.keys() - arguments.keys()
    for key in common_options:
        if not isinstance(entry[key], int):
            raise UserError(f"train_conf.hooks: {key} must be a whole number, not {entry[key]!r}")
        setattr(hook, key, entry[key])
    return hook
