"""Refuses an optimizer that the engine could not run as a plain PyTorch loop does.

ZeRO shows an optimizer flat pieces of the parameters. To learn whether an unknown one minds, a copy of it is stepped on
small scratch tensors, once whole and once in pieces. The original is not changed.
"""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from torch import nn
from torch.optim import Optimizer

from ds_train import distributed
from ds_train.config.engine_config import EngineConfig
from ds_train.data.seeds import random_state_kept, seed_all
from ds_train.engine import runtime
from ds_train.engine.deepspeed_config import sub_group_size
from ds_train.engine.optim.optimizers import UncorrectedAdam, optimizers_within, parameters_of
from ds_train.engine.optim.param_groups import only_trainable_parameters
from ds_train.utils import torch_internals
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log

_ELEMENTWISE_IN_TORCH = "Adam AdamW SGD Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop".split()
_ELEMENTWISE = (UncorrectedAdam, *(getattr(torch.optim, name) for name in _ELEMENTWISE_IN_TORCH))

_STEPS = 12  # some rules only set in after a few
_LARGE_SCRATCH = 2**16  # elements, for the first tensor of each shape
_SMALL_SCRATCH = 2**10  # for the others
_SMALLEST_RATE = 0.01  # at the start of a warm-up, no rule would move anything
_ROUNDING = 2e-6  # of a tensor's norm


def is_known(optimizer: Optimizer) -> bool:
    """Return whether this is a stock optimizer that treats each element on its own.

    Those also draw no random numbers, and keep no state in their parameter groups.
    """
    return type(optimizer) in _ELEMENTWISE  # a subclass may do anything


def check_optimizer(optimizer: Optimizer, model: nn.Module, config: EngineConfig) -> None:
    """Raise a UserError if the optimizer has wrong parameters, needs a closure, or cannot run at this ZeRO stage.

    Warn if it has step hooks under ZeRO.
    """
    _check_parameters(optimizer, model)
    _check_step(optimizer)
    if config.stage > 0 and not (is_known(optimizer) or _is_compiled_for_zero(optimizer)):
        _try_flattened(optimizer, model, config)
    if config.stage > 0 and torch_internals.has_step_hooks(optimizer):
        log.warning(
            f"at ZeRO stage {config.stage} the optimizer's step hooks see flat pieces of the parameters. "
            "If they look at norms or shapes, use stage 0."
        )


def _check_parameters(optimizer: Optimizer, model: nn.Module) -> None:
    """Raise a UserError if the optimizer has nothing to train, a parameter twice, or tensors from outside the model."""
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    if not trained:
        raise UserError("the optimizer holds no parameter that requires a gradient, so there is nothing to train")
    if len(set(trained)) < len(trained):
        raise UserError("the optimizer holds a parameter twice. Give it a tied weight only once.")
    foreign = set(trained) - set(model.parameters())
    if foreign:
        raise UserError(
            f"{len(foreign)} of the optimizer's tensors are not parameters of the model, so they could be neither "
            "shared among ranks nor saved. Register them in the model, and make the optimizer from its parameters."
        )


def _check_step(optimizer: Optimizer) -> None:
    """Raise a UserError if the optimizer's step needs a closure or sparse gradients."""
    name = type(optimizer).__name__
    _, *arguments = inspect.signature(type(optimizer).step).parameters.values()
    needs_argument = any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments)
    within = optimizers_within(optimizer)
    if needs_argument or any(isinstance(each, torch.optim.LBFGS) for each in within):
        raise UserError(f"the optimizer {name} needs a closure, and is stepped without one; use Adam, AdamW or SGD")
    if any(isinstance(each, torch.optim.SparseAdam) for each in within):
        raise UserError(f"the optimizer {name} needs sparse gradients, and the engine's are dense; use Adam")


def _is_compiled_for_zero(optimizer: Optimizer) -> bool:
    """Return whether this is one of DeepSpeed's or apex's own optimizers.

    They cannot be tested on a copy, because they keep state outside Python.
    """
    return type(optimizer) in ZERO_SUPPORTED_OPTIMIZERS


def _try_flattened(optimizer: Optimizer, model: nn.Module, config: EngineConfig) -> None:
    """Raise a UserError if the optimizer takes other steps on ZeRO's flat tensors. Warn if that cannot be tested."""
    name = type(optimizer).__name__
    layout = ZeroLayout(config.stage, distributed.world_size(), config.offloads, sub_group_size(config, model))
    device = runtime.device()
    if config.offloads:
        device = torch.device("cpu")
    try:
        with only_trainable_parameters(optimizer):
            compare_whole_with_flat(optimizer, layout, device)
    except FlatteningChanges as error:
        raise UserError(
            f"the optimizer {name} cannot run at ZeRO stage {config.stage}: it does not take the same steps on flat "
            "pieces of the parameters, which is all that ZeRO shows it. Use stage 0, or Adam, AdamW or SGD."
        ) from error
    except Exception as error:  # the caller's code, on tensors that it did not expect
        log.warning(
            f"the optimizer {name} could not be tried on scratch tensors ({one_line(error)}). ZeRO stage "
            f"{config.stage} is right only if it treats each element on its own; if it does not, use stage 0."
        )


@dataclass(frozen=True)
class ZeroLayout:
    """How ZeRO will hand the parameters to the optimizer."""

    stage: int
    ranks: int
    offloads: bool
    sub_group_size: int  # at stage 3, a rank's part of a group is cut into pieces of about this many elements


class FlatteningChanges(Exception):
    """The optimizer gives another result on ZeRO's flat tensors, or fails on them."""


def compare_whole_with_flat(optimizer: Optimizer, layout: ZeroLayout, device: torch.device) -> None:
    """Step copies of the optimizer on whole and on flat tensors, and raise `FlatteningChanges` if they differ.

    Any other error means that the optimizer cannot be tested.
    """
    piece_counts = [_piece_count(group["params"], layout) for group in optimizer.param_groups]
    with _on_scratch_values(optimizer, device):
        starts = [_joined(group["params"]) for group in optimizer.param_groups]
        gradients = [_draw_gradients(group["params"]) for group in optimizer.param_groups]
        seed_all(0, device)
        _step_whole(_copy_of(optimizer), gradients)
        expected = [_joined(group["params"]) for group in optimizer.param_groups]

        ranks = min(layout.ranks, 2)
        for rank in range(ranks):
            places = []
            for start, count in zip(starts, piece_counts, strict=True):
                of_this_rank = torch.arange(len(start), device=device).tensor_split(ranks)[rank]
                places.append(list(of_this_rank.tensor_split(count)))
            clone = _copy_of(optimizer)
            seed_all(0, device)
            try:
                _step_flat(clone, layout, starts, gradients, places)
            except Exception as error:  # such as a rule that needs matrices
                raise FlatteningChanges from error
            _require_close(clone, expected, places)


def state_keys(optimizer: Optimizer, device: torch.device) -> set[str]:
    """Return the names of the state that the optimizer keeps for a parameter after one step."""
    with _on_scratch_values(optimizer, device):
        clone = _copy_of(optimizer)
        clone.state.clear()
        for parameter in parameters_of(clone):
            parameter.grad = torch.ones_like(parameter)
        clone.step()
        states = [clone.state[parameter] for parameter in parameters_of(clone)]
    return {key for state in states for key, value in state.items() if value is not None}


@contextmanager
def _on_scratch_values(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    """Replace the data of the optimizer's parameters by small random tensors inside the block.

    They stay the same objects, because an optimizer may recognise some by identity or by an attribute.
    """
    own = [(parameter, parameter.data, parameter.grad) for parameter in parameters_of(optimizer)]
    seen_shapes = set()
    with random_state_kept(device):
        seed_all(0, device)
        try:
            for parameter, values, _ in own:
                limit = _LARGE_SCRATCH
                if values.shape in seen_shapes:
                    limit = _SMALL_SCRATCH
                seen_shapes.add(values.shape)
                parameter.grad = None
                parameter.data = _draw(_shrunk(values.shape, limit), device, powers_of_ten=(-2, 0))
            yield
        finally:
            for parameter, values, gradient in own:
                parameter.grad = None
                parameter.data = values
                parameter.grad = gradient


def _shrunk(shape: torch.Size, limit: int) -> list[int]:
    """Return the shape with its largest dimensions halved until it has at most `limit` elements."""
    sizes = list(shape)
    while math.prod(sizes) > limit:
        sizes[sizes.index(max(sizes))] //= 2
    return sizes


def _draw(shape: Any, device: torch.device, powers_of_ten: tuple[int, int]) -> torch.Tensor:
    """Return a random tensor with a random magnitude, which exposes an optimizer that looks at norms."""
    magnitude = 10 ** torch.empty(()).uniform_(*powers_of_ten)
    return (magnitude * torch.randn(shape)).to(device)


def _draw_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return one flat random gradient for these parameters for each step of the test."""
    steps = []
    for _ in range(_STEPS):
        steps.append(_joined([_draw(tensor.shape, tensor.device, powers_of_ten=(-3, 1)) for tensor in parameters]))
    return steps


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Flatten the tensors, and concatenate them."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _copy_of(optimizer: Optimizer) -> Optimizer:
    """Return a copy of the optimizer over the same parameters, for test steps.

    It has no hooks, and a learning rate of at least 0.01. Its constructor is not called.
    """
    originals = optimizers_within(optimizer)
    # What deepcopy finds in its memo, it takes as the copy. Left to itself it would drop a subclass's attributes.
    memo: dict[int, Any] = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    for original in originals:
        memo[id(original)] = object.__new__(type(original))
        memo |= _state_at_scratch_size(original)

    for original in originals:
        attributes = vars(memo[id(original)])
        for name, value in vars(original).items():
            if name == "step":
                continue  # a scheduler puts one there, which steps the original
            attributes[name] = value
            if name.endswith("_hooks"):
                attributes[name] = OrderedDict()
            elif not _is_the_model(value, optimizer):
                with suppress(TypeError):  # such as a lock, which is shared instead
                    attributes[name] = copy.deepcopy(value, memo)

    clone = memo[id(optimizer)]
    for group in clone.param_groups:
        if group.get("lr") is not None and group["lr"] < _SMALLEST_RATE:
            group["lr"] = group["lr"] * 0 + _SMALLEST_RATE  # a tensor stays a tensor
    return clone


def _is_the_model(value: object, optimizer: Optimizer) -> bool:
    """Return whether a value is a module that holds some of the optimizer's parameters."""
    return isinstance(value, nn.Module) and not set(value.parameters()).isdisjoint(parameters_of(optimizer))


def _state_at_scratch_size(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Return the state that exists before the first step, as Adagrad's does, cut to the scratch tensors' size.

    The keys are the ids of the original tensors.
    """
    corners = {}
    for parameter in parameters_of(optimizer):
        corner = tuple(slice(size) for size in parameter.shape)
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, torch.Tensor) and value.dim() == parameter.dim() > 0:
                corners[id(value)] = value.detach()[corner].to(parameter.device, copy=True)
    return corners


def _piece_count(parameters: list[torch.Tensor], layout: ZeroLayout) -> int:
    """Return into how many flat pieces the test cuts one rank's part of a parameter group."""
    before_the_last = sum(math.ceil(parameter.numel() / layout.ranks) for parameter in parameters[:-1])
    if layout.stage == 3 and before_the_last >= layout.sub_group_size:
        return 2  # which shows as much as more would
    return 1


def _step_whole(clone: Optimizer, gradients: list[list[torch.Tensor]]) -> None:
    """Step the optimizer's copy once for each test gradient, on whole parameters, which change in place."""
    for step in range(_STEPS):
        for group, by_step in zip(clone.param_groups, gradients, strict=True):
            parts = by_step[step].split([parameter.numel() for parameter in group["params"]])
            for parameter, part in zip(group["params"], parts, strict=True):
                parameter.grad = part.view_as(parameter).clone()
        clone.step()
    for parameter in parameters_of(clone):
        parameter.grad = None


def _step_flat(
    clone: Optimizer,
    layout: ZeroLayout,
    starts: list[torch.Tensor],
    gradients: list[list[torch.Tensor]],
    places: list[list[torch.Tensor]],
) -> None:
    """Replace the parameters in the copy's groups by flat pieces of `starts`, and step those as one ZeRO rank does.

    There is one step for each test gradient. `places` holds the element indices of each piece of each group.
    """
    pieces = []
    for group, start, by_step, indices in zip(clone.param_groups, starts, gradients, places, strict=True):
        masters = [start[index].requires_grad_() for index in indices]
        for master, index in zip(masters, indices, strict=True):
            _flatten_state(clone, group["params"], master, index)
            pieces.append((group, master, [gradient[index] for gradient in by_step]))
        group["params"] = masters

    for step in range(_STEPS):
        if layout.offloads:  # there every piece has its gradient all the time
            for _, master, by_step in pieces:
                master.grad = by_step[step]
        for group, master, by_step in pieces:
            master.grad = by_step[step]
            with _showing_only(clone, group, master, layout.stage):
                clone.step()
            if not layout.offloads:
                master.grad = None


def _flatten_state(clone: Optimizer, parameters: list[torch.Tensor], master: torch.Tensor, index: torch.Tensor) -> None:
    """Give a flat master the optimizer's existing state for the elements at `index`."""
    for holder in optimizers_within(clone):
        states = [holder.state.get(parameter) or {} for parameter in parameters]
        for key, first in states[0].items():
            values: list[Any] = [state.get(key) for state in states]
            shapes = [getattr(value, "shape", None) for value in values]
            if shapes == [parameter.shape for parameter in parameters]:
                holder.state[master][key] = _joined(values).to(master.device)[index]
            else:
                holder.state[master][key] = copy.deepcopy(first)


@contextmanager
def _showing_only(clone: Optimizer, group: dict[str, Any], master: torch.Tensor, stage: int) -> Iterator[None]:
    """Hide other parameters from the optimizer inside the block, as ZeRO does for each call of `step`.

    At stage 3 all groups stay, empty but for `master`. At stages 1 and 2 only `group` stays.
    """
    groups = clone.param_groups
    members = [each["params"] for each in groups]
    if stage == 3:
        for each in groups:
            each["params"] = []
        group["params"] = [master]
    else:
        clone.param_groups = [group]
    yield
    if stage != 3:
        clone.param_groups = groups
    for each, parameters in zip(groups, members, strict=True):
        each["params"] = parameters


def _require_close(clone: Optimizer, expected: list[torch.Tensor], places: list[list[torch.Tensor]]) -> None:
    """Raise `FlatteningChanges` if the flat pieces differ from the expected values by more than rounding."""
    for group, whole, indices in zip(clone.param_groups, expected, places, strict=True):
        wanted = whole[torch.cat(indices)].nan_to_num(0, 0, 0)
        actual = _joined(group["params"]).nan_to_num(0, 0, 0)
        # In short stretches, or a large matrix that agrees would hide a bias that does not.
        for ours, theirs in zip(actual.split(_SMALL_SCRATCH), wanted.split(_SMALL_SCRATCH), strict=True):
            if (ours - theirs).norm() > _ROUNDING * theirs.norm():
                raise FlatteningChanges
