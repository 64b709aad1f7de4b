"""Manages a job's optimizer, from the moment that it is built until it goes back to the caller."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ds_train import distributed
from ds_train.checkpoint.storable import Lost, leaves
from ds_train.config.engine_config import EngineConfig
from ds_train.data.seeds import derive_seed, random_state_kept, seed_all
from ds_train.engine import runtime
from ds_train.engine.internals.partitions import Partition
from ds_train.engine.optim import param_groups, restoring
from ds_train.engine.optim.checks import check_optimizer, is_known, state_keys
from ds_train.engine.optim.optimizers import Optimization, optimizers_within, parameters_of
from ds_train.engine.optim.param_groups import GroupState
from ds_train.engine.saved_state import OptimizerState, SavedState, engine_record
from ds_train.utils.errors import one_line
from ds_train.utils.log import log
from ds_train.utils.patching import Patches

# These entries of a parameter group or a scheduler follow from the others, or do not change the update.
_NOT_COMPARED = ("params", "initial_lr", "fused", "foreach", "capturable")
_DERIVED_BY_SCHEDULERS = "base_lrs _last_lr _step_count _get_lr_called_within_step _is_initial".split()


class ManagedOptimizer:
    """The torch optimizer and its schedule, for `Engine`. Each of the caller's factories is called exactly once."""

    def __init__(
        self,
        model: nn.Module,
        config: EngineConfig,
        optimization: Optimization,
        saved: SavedState | None,
        patches: Patches,
        *,
        has_masters: bool,
    ) -> None:
        """Build and check the optimizer and its schedule, and replay the schedule to the checkpoint's step.

        `has_masters` says that DeepSpeed will step fp32 copies of the parameters. Closing `patches` gives the optimizer
        back as the caller knew it.
        """
        self._config = config
        self._saved_record: dict[str, Any] = {}
        if saved:
            self._saved_record = engine_record(saved.extras)
        self._patches = patches

        self.optimizer = optimization.make_optimizer(model)
        check_optimizer(self.optimizer, model, config)
        param_groups.rewind_optimizer(self.optimizer, is_resuming=saved is not None)
        patches.enter_context(param_groups.groups_returned_afterwards(self.optimizer))
        self.schedule = optimization.make_schedule(self.optimizer)
        param_groups.rewind_scheduler(self.schedule.scheduler, is_resuming=saved is not None)
        self._warn_of_detached_scheduler()
        self._first_options = _numeric_options(self.optimizer, self.schedule.scheduler)
        self.schedule.advance(self._saved_record.get("updates", 0))

        names = {parameter: name for name, parameter in model.named_parameters()}
        self._hide_groups(has_masters or not names.keys() >= set(parameters_of(self.optimizer)))
        self.parameters = {names[parameter]: parameter for parameter in parameters_of(self.optimizer)}
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self._group_state = GroupState(self.optimizer, names)

        self._saved_state = None
        if saved:
            self._saved_state = self._state_if_it_fits(saved)
        self._own_states = [(holder, self._take_state(holder, names)) for holder in optimizers_within(self.optimizer)]

    def attach(self, partitions: list[Partition]) -> None:
        """Load the optimizer's initial state, and then the checkpoint's if any, for the tensors that DeepSpeed steps.

        Closing the patches later calls `_detach`.
        """
        self._patches.callback(self._detach, partitions)
        for holder, state in self._own_states:
            self._restore(holder, partitions, state)
        self._own_states = []
        if self._saved_state:
            self._resume(partitions, self._saved_state)
        self._saved_state = None

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Return a context to enter around DeepSpeed's optimizer step.

        For a custom optimizer, it tracks state in the parameter groups, and at stage 0 gives all ranks the same random
        draws.
        """
        with ExitStack() as stack:
            if not is_known(self.optimizer):
                stack.enter_context(self._group_state.watching())
                if self._config.stage == 0 and distributed.world_size() > 1:
                    # Every rank steps its own copy of the weights, so a rule that draws must draw the same on all.
                    stack.enter_context(random_state_kept(runtime.device()))
                    seed_all(derive_seed(self._config.seed, "optimizer", self.schedule.updates), runtime.device())
            yield

    def record(self) -> dict[str, Any]:
        """Return what a resume needs to know of the optimizer, beside the state that DeepSpeed saves."""
        return {
            "updates": self.schedule.updates,
            "optimizer": type(self.optimizer).__name__,
            "trained": list(self.parameters),
            "group_state": self._group_state.state_dict(),
            "options": self._options(),
        }

    def changed_options(self) -> list[str]:
        """Return a phrase for each option of the optimizer or the scheduler that differs from the checkpoint's."""
        then = self._saved_record.get("options", {})
        return [
            f"{name} was {then[name]} and is now {value}"
            for name, value in self._options().items()
            if then.get(name, value) != value
        ]

    def _options(self) -> dict[str, str]:
        """Return the optimizer's and scheduler's initial options as strings by name, to compare on a resume.

        Under a `LambdaLR`, the sum of the rates so far is included.
        """
        if self.schedule.rate_sum:
            return self._first_options | {"the sum of the scheduled rates": f"{self.schedule.rate_sum:.6g}"}
        return self._first_options

    # Setting up

    def _warn_of_detached_scheduler(self) -> None:
        """Warn if the scheduler was built for another optimizer, and so cannot change this one's rate."""
        scheduled = getattr(self.schedule.scheduler, "optimizer", None)
        if isinstance(scheduled, Optimizer):
            live_groups = {id(group) for each in optimizers_within(self.optimizer) for group in each.param_groups}
            if live_groups.isdisjoint(map(id, scheduled.param_groups)):
                log.warning("the scheduler belongs to another optimizer, so the learning rate stays constant")

    def _hide_groups(self, hides_frozen: bool) -> None:
        """Hide empty parameter groups from DeepSpeed, and frozen parameters too if asked. The scheduler still sees all.

        Frozen parameters stay where they can, because a caller may unfreeze them during the run.
        """
        all_groups = list(self.optimizer.param_groups)
        if hides_frozen:
            self._patches.enter_context(param_groups.only_trainable_parameters(self.optimizer))
        else:
            self._patches.enter_context(param_groups.empty_groups_hidden(self.optimizer))
        param_groups.show_all_groups_to(self.schedule.scheduler, self.optimizer, all_groups, self._patches)

    def _take_state(self, holder: Optimizer, names: dict[Any, str]) -> OptimizerState:
        """Remove and return the state that an optimizer has before its first step, as Adagrad does.

        It has to move to the masters, which may be on another device.
        """
        by_name = {}
        for key in list(holder.state):
            if isinstance(key, torch.Tensor):
                state = holder.state.pop(key)
                if key in names:
                    by_name[names[key]] = state
        return OptimizerState(by_name)

    def _detach(self, partitions: list[Partition]) -> None:
        """Move the optimizer's state from the masters back to the model's parameters.

        Under ZeRO it is dropped, because one rank's shard is of no use to the caller.
        """
        for holder in optimizers_within(self.optimizer):
            for partition in partitions:
                state = holder.state.pop(partition.master, None)
                if state and self._config.stage == 0:
                    holder.state[self.parameters[partition.name]] = state
            if self._config.stage > 0:
                holder.state.clear()

    # Resuming

    def _state_if_it_fits(self, saved: SavedState) -> OptimizerState | None:
        """Return the checkpoint's optimizer state, or warn and return None if it cannot be used."""
        reason = self._reason_to_restart(saved.optimizer)
        if reason:
            log.warning(f"the optimizer restarts: {reason}")
            return None
        return saved.optimizer

    def _reason_to_restart(self, saved: OptimizerState | None) -> str | None:
        """Return why the saved state cannot be loaded into this optimizer, or None if it can."""
        if saved is None:
            return "the checkpoint holds no state for it"
        kind = type(self.optimizer).__name__
        saved_kind = self._saved_record.get("optimizer")  # another trainer's checkpoint names none
        if saved_kind not in (None, *(type(each).__name__ for each in optimizers_within(self.optimizer))):
            return f"it was {saved_kind}, and is now {kind}"

        trained = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        unfrozen = trained - set(self._saved_record.get("trained", trained))
        if unfrozen:
            return f"{len(unfrozen)} tensors are no longer frozen, such as {min(unfrozen)}"

        for leaf in leaves([saved.by_name, saved.shared]):
            if isinstance(leaf, Lost):
                return f"its state had a value of type {leaf.type_name}, which a checkpoint cannot hold"
        if self._loads_own_format(saved):
            return None
        if not saved.is_understood:
            return f"{kind} saves its state in a form of its own, which only an unchanged run at stage 0 can load"
        if self._config.stage > 0 or self._saved_record.get("stage", 0) > 0:
            key = restoring.unshardable_key(saved, self._shapes)
            if key:
                return f"its state `{key}` cannot be divided among ZeRO's shards"
        return self._difference_in_keys(saved, names_its_kind=saved_kind is not None)

    def _difference_in_keys(self, saved: OptimizerState, *, names_its_kind: bool) -> str | None:
        """Return why the saved state's keys, such as `exp_avg`, do not fit this optimizer, or None if they do."""
        kind = type(self.optimizer).__name__
        saved_keys = {key for state in saved.by_name.values() for key, value in state.items() if value is not None}
        if names_its_kind and not (saved_keys and is_known(self.optimizer)):
            return None
        try:
            with param_groups.only_trainable_parameters(self.optimizer):
                keys = state_keys(self.optimizer, runtime.device())
        except Exception as error:  # the caller's code, on tensors that it did not expect
            return f"the checkpoint's state may not be that of {kind} ({one_line(error)})"
        if not names_its_kind and keys - {"step"} != saved_keys - {"step"}:
            return f"the checkpoint's state is not that of {kind}"
        if keys - saved_keys:
            return f"with its new settings {kind} keeps `{min(keys - saved_keys)}`, which the checkpoint lacks"
        return None

    def _loads_own_format(self, saved: OptimizerState) -> bool:
        """Return whether the state must go through the optimizer's own `load_state_dict`, and can."""
        is_unchanged = self._config.stage == 0 and self._saved_record.get("trained") == list(self.parameters)
        return is_unchanged and saved.state_dict is not None and restoring.has_own_format(self.optimizer)

    def _resume(self, partitions: list[Partition], saved: OptimizerState) -> None:
        """Load the checkpoint's state into the optimizer and its parameter groups.

        If the optimizer refuses it, warn.
        """
        if self._loads_own_format(saved):
            assert saved.state_dict is not None
            try:
                restoring.load_own_format(self.optimizer, saved.state_dict)
            except (ValueError, KeyError) as error:  # such as for groups of other sizes
                log.warning(f"the optimizer restarts: it cannot load the checkpoint's state ({one_line(error)})")
                return
        else:
            self._restore(restoring.state_holder(self.optimizer), partitions, saved)
        self._group_state.load_state_dict(self._saved_record.get("group_state", {}), self._state_device())

        saved_stage = self._saved_record.get("stage", self._config.stage)
        if saved_stage != self._config.stage:
            log.warning(f"saved at ZeRO stage {saved_stage}; the optimizer's state is resharded and carries on")

    def _restore(self, holder: Optimizer, partitions: list[Partition], state: OptimizerState) -> None:
        """Load state into an optimizer, whole at stage 0 and in shards otherwise."""
        if self._config.stage == 0:
            restoring.restore_unsharded(holder, partitions, state)
        else:
            restoring.restore_sharded(holder, partitions, state, self._shapes)

    def _state_device(self) -> torch.device:
        """Return the device that holds the optimizer's state, which is the CPU with offload."""
        if self._config.offloads:
            return torch.device("cpu")
        return runtime.device()


def _numeric_options(optimizer: Optimizer, scheduler: Any) -> dict[str, str]:
    """Return the class names and the numeric options of an optimizer and a scheduler, as strings by readable name."""
    options: dict[str, Any] = {}
    for number, group in enumerate(optimizer.param_groups):
        owner = "the optimizer's" if number == 0 else f"parameter group {number}'s"
        options |= {f"{owner} {key}": value for key, value in group.items() if key not in _NOT_COMPARED}
        options[f"{owner} lr"] = group.get("initial_lr", group.get("lr"))
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if key not in _DERIVED_BY_SCHEDULERS:
            options[f"the scheduler's {key.lstrip('_')}"] = value

    texts = {"the optimizer": type(optimizer).__name__, "the scheduler": type(scheduler).__name__.removesuffix("Type")}
    return texts | {name: text for name, value in options.items() if (text := ", ".join(_numbers_in(value)))}


def _numbers_in(value: Any) -> Iterator[str]:
    """Yield the numbers in an option as strings, also those in a nested scheduler and in the keys of milestones."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, LRScheduler):
        value = [each for key, each in vars(value).items() if key not in _DERIVED_BY_SCHEDULERS]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _numbers_in(each)
    elif isinstance(value, int | float):
        yield str(value) if isinstance(value, bool) else f"{value:.6g}"
