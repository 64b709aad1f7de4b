"""Hands gradients to the reduction while backward still runs, in an order that is the same on every rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import nn

from ds_train import distributed
from ds_train.utils import torch_internals
from ds_train.utils.patching import Patches


class Reducer(Protocol):
    """Averages gradients over the ranks. It matches them across ranks by the order in which they are added."""

    def begin(self, *, is_last: bool) -> None:
        """Start a round of averaging. Rounds add up until the last, after which the optimizer steps."""

    def bytes_to_add(self, parameter: nn.Parameter) -> int:
        """Return how much device memory `add` would allocate for this parameter."""

    def add(self, parameter: nn.Parameter) -> None:
        """Hand over a parameter's gradient to be averaged. All ranks must add the same parameters in the same order."""

    def finish(self) -> None:
        """End the round, and wait until all its gradients are averaged. All ranks must call it."""

    def discard(self) -> None:
        """Forget the step's gradients, also in the middle of a round."""


class Gate:
    """Passes gradients from backward to a `Reducer` in one fixed order, at stages 0 to 2.

    Ranks may use different parameters, or the same ones in another order. So in each round the gate passes on every
    parameter. A gradient that comes early waits for its turn, and a parameter without one is sent as zeros.
    """

    def __init__(self, order: Sequence[nn.Parameter], reducer: Reducer, patches: Patches) -> None:
        self.is_reducing = False  # still true after an error within the reducer, when the ranks are out of step
        self._order = list(order)
        self._reducer = reducer
        self._patches = patches
        self._hooked: set[nn.Parameter] = set()
        self._queue: list[nn.Parameter] = []  # the next to be passed on is at the end; empty between rounds
        self._waiting: set[nn.Parameter] = set()
        self._passed: set[nn.Parameter] = set()
        # A nested backward, as in reentrant checkpointing, can add to a gradient that has already been passed on.
        self._late: dict[nn.Parameter, torch.Tensor] = {}
        self._set_aside: torch.Tensor | None = None

    @property
    def has_late_gradients(self) -> bool:
        """Whether backward has added to a gradient after it was sent to be averaged."""
        return bool(self._late)

    def open(self, *, is_last: bool) -> None:
        """Begin a round of averaging, unless one has begun."""
        if self._queue or self._passed:
            return
        self._reducer.begin(is_last=is_last)
        # A caller may unfreeze a parameter during the run.
        self._queue = [parameter for parameter in reversed(self._order) if parameter.requires_grad]
        for parameter in self._queue:
            if parameter not in self._hooked:
                self._hook(parameter)

    def close(self) -> None:
        """Give the remaining gradients to the reducer, and wait until all are averaged. All ranks must call it."""
        while self._queue:
            self._pass_on_next()
        self._passed.clear()
        with self._reducing():
            self._reducer.finish()

    def reduce_late_gradients(self) -> None:
        """Run one more round for the parameters whose gradient grew, on any rank, after it was sent.

        All ranks must call it.
        """
        mine = [number for number, parameter in enumerate(self._order) if parameter in self._late]
        for number in sorted(set(distributed.all_gather_lists(mine))):
            parameter = self._order[number]
            parameter.grad = self._late_plus_averaged(parameter)
            self._queue.append(parameter)
        self._reducer.begin(is_last=True)
        self.close()

    def discard(self) -> None:
        """Forget all gradients of the current step, also in the middle of a round."""
        self._queue.clear()
        self._waiting.clear()
        self._passed.clear()
        self._late.clear()
        self._set_aside = None
        self.is_reducing = False
        self._reducer.discard()

    def _late_plus_averaged(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """Return a parameter's late gradient plus the average that it already holds.

        That average is the same on all ranks, so averaging it again does not change it.
        """
        late = self._late.pop(parameter, None)
        if late is None:
            return parameter.grad
        if parameter.grad is None:
            return late
        return late.add_(parameter.grad)

    def _hook(self, parameter: nn.Parameter) -> None:
        """Register the hooks that run before and after backward adds to this parameter's gradient."""
        self._patches.enter_context(parameter.register_hook(partial(self._before_accumulating, parameter)))
        self._patches.enter_context(parameter.register_post_accumulate_grad_hook(self._after_accumulating))
        self._hooked.add(parameter)

    def _before_accumulating(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        """Set this parameter's gradient aside if it was already sent, so that the new one accumulates apart."""
        if parameter in self._passed:  # its `grad` is the reducer's now, and may be on the wire
            self._set_aside = parameter.grad
            parameter.grad = self._late.get(parameter)

    def _after_accumulating(self, parameter: nn.Parameter) -> None:
        """Mark a parameter's gradient as ready, and give the reducer all those whose turn has come.

        If this gradient was already sent, keep the new part as a late gradient.
        """
        if parameter in self._passed:
            if parameter.grad is not None:
                self._late[parameter] = parameter.grad
            parameter.grad = self._set_aside
            self._set_aside = None
        elif self._queue:
            self._waiting.add(parameter)
            while self._waiting and self._can_pass_on(self._queue[-1]):
                self._pass_on_next()

    def _can_pass_on(self, parameter: nn.Parameter) -> bool:
        """Return whether a parameter's gradient has arrived, or will never arrive in this backward."""
        return parameter in self._waiting or not torch_internals.is_in_this_backward(parameter)

    def _pass_on_next(self) -> None:
        """Give the next parameter in the fixed order to the reducer, with zeros if it has no gradient."""
        parameter = self._queue[-1]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        # Allocate first: if memory runs out here, the round can still be finished once activations are freed.
        room = self._reducer.bytes_to_add(parameter)
        if room and not parameter.is_cpu:
            torch.empty(room, dtype=torch.uint8, device=parameter.device)

        with self._reducing():
            self._reducer.add(parameter)
        self._queue.pop()
        self._waiting.discard(parameter)
        self._passed.add(parameter)

    @contextmanager
    def _reducing(self) -> Iterator[None]:
        """Set `is_reducing` inside the block. It stays set if the block raises."""
        self.is_reducing = True
        yield
        self.is_reducing = False


class LoneGate:
    """Stands in for a `Gate` on a single rank at stage 0, where nothing is averaged and no hooks are needed."""

    is_reducing = False
    has_late_gradients = False

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters

    def open(self, *, is_last: bool) -> None:
        """Do nothing: gradients stay where backward leaves them."""

    def close(self) -> None:
        """Give zeros to each trained parameter that has no gradient, as a `Gate` does."""
        for parameter in self._parameters:
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)

    def discard(self) -> None:
        """Do nothing, because this gate keeps no gradients."""
