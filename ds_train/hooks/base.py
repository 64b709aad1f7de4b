"""The hook interface, the list that calls the hooks, and the saving of their states."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import hydra
import torch
from pydantic_core import to_jsonable_python

from ds_train import distributed
from ds_train.checkpoint.storable import from_storable, map_leaves, to_storable
from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log, warn_once

# A recipe may give these for any hook.
_COMMON_OPTIONS = ("priority", "interval")


class Hook:
    """An observer of a run, which the trainer calls at each event. Subclass it, and override the events you need.

    Every event receives the `Run`, and its return value is ignored. An exception in an event ends the run.

    Attributes:
        priority: Hooks with a lower value run first.
        interval: `before_step` and `after_step` are called on every `interval`-th optimizer step.
        every_rank: Whether the hook runs on all ranks. By default it runs only on rank 0.
    """

    priority: int = 50
    interval: int = 1
    every_rank: bool = False

    def before_train(self, run: Run) -> None:
        """Handle the start of training. This is also called when a run resumes, after `load_state_dict`."""

    def after_train(self, run: Run, result: RunResult) -> None:
        """Handle the end of training, whether the run finished or was stopped. This is not called after an error.

        Args:
            run: The run's current state.
            result: The recommended checkpoint, its scores, and the signal that stopped the run, if any.
        """

    def before_epoch(self, run: Run) -> None:
        """Handle the start of an epoch. This is not called again if a run resumes in the middle of the epoch."""

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Handle the end of an epoch, after its last validation and before its save.

        Args:
            run: The run's current state.
            report: The epoch's mean training stats and its last validation scores.
        """

    def before_step(self, run: Run) -> None:
        """Handle the start of an optimizer step, before its first forward pass."""

    def after_step(self, run: Run, report: StepReport) -> None:
        """Handle the end of an optimizer step, even one whose update was skipped.

        Args:
            run: The run's current state, which already counts this step.
            report: The step's stats, learning rate, gradient norm and timings.
        """

    def before_validation(self, run: Run) -> None:
        """Handle the start of a validation. This is called once, however many validation sets there are."""

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Handle the scores of one validation set. This is called once for each set.

        Args:
            run: The run's current state.
            report: The set's name, its stats, and a few example transcripts.
        """

    def before_save(self, run: Run) -> None:
        """Handle the start of a save, before `state_dict` is called for it."""

    def after_save(self, run: Run, report: SaveReport) -> None:
        """Handle a save once it is on disk, which may be a few steps after it began.

        Args:
            run: The run's current state.
            report: The saved step, the paths of its files, and whether it is the best so far.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in each checkpoint.

        Returns:
            Numbers, text, bytes, tensors and numpy arrays, in dicts, lists, tuples, sets and deques.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the hook's state when a run resumes. This is called before `before_train`.

        Args:
            state: What `state_dict` returned for the checkpoint, with its tensors on the CPU.
        """

    def close(self) -> None:
        """Release the hook's resources. This is called last, also after an error or for an already finished run."""


class Hooks:
    """The hooks that run on this rank, in order of priority. The trainer sends its events through it."""

    def __init__(self, hooks: Iterable[Hook], run: Run) -> None:
        self._run = run
        self._hooks: dict[str, Hook] = {}
        for hook in sorted(hooks, key=lambda hook: hook.priority):
            if hook.interval < 1:
                raise UserError(f"{type(hook).__name__}.interval must be at least 1")
            # A checkpoint stores the hook's state under this name, so a second hook of the same class gets a "+".
            name = f"{distributed.rank()}/{type(hook).__name__}"
            while name in self._hooks:
                name += "+"
            if hook.every_rank or distributed.is_master():
                self._hooks[name] = hook

    def emit(self, event: str, *report: object, step: int = 0) -> None:
        """Call the method named `event` on each hook.

        If `step` is given, skip the hooks whose interval does not divide it.
        """
        for hook in self._hooks.values():
            if step % hook.interval == 0:
                getattr(hook, event)(self._run, *report)

    def state_dict(self) -> dict[str, Any]:
        """Return the states of this rank's hooks, encoded for a checkpoint, under names such as "0/Console"."""
        return _encode_all({name: hook.state_dict() for name, hook in self._hooks.items()})

    def snapshot(self) -> dict[str, Any]:
        """Return the hooks' encoded states as `state_dict` does, but skip any hook that cannot give its state yet."""
        return _encode_all(self._available_states())

    def may_swap_weights(self) -> bool:
        """Return whether a user's hook overrides `before_validation`, and so may swap the model's weights there.

        A hook that validates a moving average of the weights does that.
        """
        for hook in self._hooks.values():
            module = getattr(hook.before_validation, "__module__", None) or ""
            if not module.startswith("ds_train."):
                return True
        return False

    def check_states(self) -> None:
        """Raise a UserError if a hook's state cannot be stored in a checkpoint.

        Call it before the first step, so that no work is lost.
        """
        for name, state in self._available_states().items():
            try:
                _encode_state(state, _class_name(name))
            except TypeError as error:
                raise UserError(f"{error}. Use numbers, text, tensors and arrays, in dicts and lists.") from error

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Give each hook its saved state, if there is one."""
        for name, hook in self._hooks.items():
            if name in states:
                hook.load_state_dict(_decode_state(states[name]))

    def close(self) -> None:
        """Close every hook, even if closing one of them raises."""
        with ExitStack() as closing:
            for hook in reversed(self._hooks.values()):
                closing.callback(hook.close)

    def close_unused(self) -> None:
        """Close the hooks of a run that had nothing left to do.

        An error is only a warning here, because a hook may rely on `before_train`, which was not called.
        """
        for hook in self._hooks.values():
            try:
                hook.close()
            except Exception as error:
                log.warning(f"{type(hook).__name__}.close failed, in a run that did not train: {one_line(error)}")

    def _available_states(self) -> dict[str, Any]:
        """Return each hook's state by name, leaving out the hooks whose `state_dict` raises."""
        states = {}
        for name, hook in self._hooks.items():
            with suppress(Exception):  # a hook may have no state before its first step, or its first validation
                states[name] = hook.state_dict()
        return states


def hook_from_recipe(entry: Mapping[str, Any]) -> Hook:
    """Build a hook from an entry of `train_conf.hooks`, or raise a UserError if the entry is invalid.

    `priority` and `interval` are set on the hook afterwards, so its constructor need not take them.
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


def _encode_all(states: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hooks' states that are not empty, by name, encoded for a checkpoint.

    A state that cannot be stored is left out with a warning, so that the run's weights are still saved.
    """
    encoded = {}
    for name, state in states.items():
        try:
            if state:
                encoded[name] = _encode_state(state, _class_name(name))
        except TypeError as error:
            warn_once(f"{error}. That hook's state is not saved, and a resumed run will not give it back.")
    return encoded


def _class_name(name: str) -> str:
    """Return the class name in a hook's key: "Console" for "0/Console+"."""
    return name.partition("/")[2].rstrip("+")


def _encode_state(state: Any, hook_name: str) -> Any:
    """Return a copy of a hook's state that a checkpoint can store. Raise TypeError if a value cannot be stored."""
    stored = to_storable(state, otherwise=partial(_to_json_types, hook_name))
    return map_leaves(stored, _cpu_copy)


def _decode_state(stored: Any) -> Any:
    """Rebuild a hook's state from a checkpoint.

    Its tensors are copied, because they are memory-mapped from a file that will be deleted later.
    """
    return from_storable(map_leaves(stored, _cpu_copy))


def _cpu_copy(leaf: Any) -> Any:
    """Return a plain CPU copy of a tensor. Return any other value unchanged."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = leaf.detach().to("cpu", copy=True)
    if type(copy) is not torch.Tensor:
        return copy.as_subclass(torch.Tensor)  # a checkpoint with a subclass in it would not load
    return copy


def _to_json_types(hook_name: str, value: Any) -> Any:
    """Convert a value such as a path, a date or a dataclass to JSON types, with a warning, or raise TypeError."""
    finding = f"{hook_name}.state_dict() holds a value of type {type(value).__name__}"
    if isinstance(value, Iterator):  # reading it would use it up
        raise TypeError(f"{finding}, which a checkpoint cannot store")
    try:
        plain = to_jsonable_python(value)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{finding}, which a checkpoint cannot store") from error
    warn_once(f"{finding}, which comes back from a checkpoint as a {type(plain).__name__}")
    return plain
