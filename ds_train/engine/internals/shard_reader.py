"""Reads DeepSpeed's shards as whole named tensors, whatever stage and world size wrote them.

A checkpoint has model files (one, or at stage 3 one for each rank) and, under ZeRO, an optimizer file for each rank.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from ds_train.checkpoint.storable import from_storable
from ds_train.checkpoint.weights import Weights, load_file
from ds_train.engine.saved_state import OptimizerState, SavedState, SplitTensor, engine_record
from ds_train.model.meta_device import placeholder_tensor
from ds_train.utils.errors import UserError

# Shards hold instances of these. They are plain data, and safe to load.
_PLAIN_CLASSES: list[Any] = [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]

_Join = Callable[[SplitTensor, torch.Size], torch.Tensor]


class _Fragment(NamedTuple):
    """Where a rank's part of a parameter lies in one of its flat masters."""

    name: str
    group: int
    elements: slice


def read_shards(folder: Path, *, shapes_only: bool = False) -> SavedState:
    """Read a checkpoint's folder into whole weights and optimizer state, without running pickled code.

    With `shapes_only`, sharded parameters become placeholders of the right shape, which saves a rank their memory.
    """
    join = _shape_only if shapes_only else SplitTensor.read_whole
    with torch.serialization.safe_globals(_PLAIN_CLASSES):
        model_files = _load_by_rank(folder, "*model_states.pt")
        optimizer_files = _load_by_rank(folder, "*optim_states.pt")
    if not model_files:
        raise UserError(f"{folder} holds no DeepSpeed checkpoint")
    model = model_files[0]
    shards = [file["optimizer_state_dict"] for file in optimizer_files]
    if model.get("param_shapes") and len(shards) != model["dp_world_size"]:
        raise UserError(f"{folder} holds the shards of {len(shards)} of its {model['dp_world_size']} ranks")

    optimizer: OptimizerState | None
    if shards:
        masters, optimizer = _read_sharded_optimizer(model, shards, join)
    else:
        masters, optimizer = _read_unsharded_optimizer(model)

    # The module's own tensors may be rounded to half precision, or at stage 3 empty. The masters are exact.
    weights = dict(model["module"]) | masters
    if shards and shards[0]["zero_stage"] == 3:
        weights |= _read_frozen_parameters(model_files, join)
    ties = engine_record(model).get("ties", model.get("shared_params") or {})
    weights |= {alias: weights[owner] for alias, owner in ties.items()}
    return SavedState(weights, optimizer, extras=model)


def _shape_only(tensor: SplitTensor, shape: torch.Size) -> torch.Tensor:
    """Return a placeholder of this shape, without reading the tensor."""
    return placeholder_tensor(shape, torch.float32)


def _load_by_rank(folder: Path, pattern: str) -> list[Any]:
    """Load the files that match the pattern, in the order of their ranks."""

    def ranks_in_name(path: Path) -> list[int]:
        return [int(digits) for digits in re.findall(r"rank_(\d+)", path.name)]

    return [load_file(path) for path in sorted(folder.glob(pattern), key=ranks_in_name)]


def _read_unsharded_optimizer(model: dict[str, Any]) -> tuple[Weights, OptimizerState | None]:
    """Return the fp32 masters and the optimizer's state of a stage 0 checkpoint, by parameter name.

    The state is stored by number, and only our own record says which parameter each number is. So another trainer's
    checkpoint gives no masters and None.
    """
    names = engine_record(model).get("trained")
    if names is None:
        return {}, None

    saved = model["optimizer"]
    masters: Weights = {}
    if "fp32_groups" in saved:  # the weights are half, and a wrapper holds the masters and the torch optimizer
        tensors = [master.detach() for group in saved["fp32_groups"] for master in group]
        masters = dict(zip(names, tensors, strict=True))
        saved = saved["optimizer_state_dict"]
    saved = from_storable(saved)
    if "state" not in saved:
        return masters, OptimizerState(state_dict=saved, is_understood=False)
    by_name = {name: saved["state"][number] for number, name in enumerate(names) if number in saved["state"]}
    return masters, OptimizerState(by_name, _shared_state(saved["state"]), saved)


def _shared_state(states: dict[Any, Any]) -> dict[str, Any]:
    """Return the entries of an optimizer's state that belong to no single parameter."""
    return {key: value for key, value in states.items() if isinstance(key, str)}


def _read_sharded_optimizer(
    model: dict[str, Any], shards: list[dict[str, Any]], join: _Join
) -> tuple[Weights, OptimizerState]:
    """Return the fp32 weights and the optimizer's state by parameter name, from all ranks' loaded shards.

    `join` makes each weight from its parts. State with a value for each element stays a `SplitTensor`.
    """
    shapes = {name: shape for group in model["param_shapes"] for name, shape in group.items()}
    masters: dict[str, SplitTensor] = defaultdict(SplitTensor)
    by_name: dict[str, dict[str, Any]] = defaultdict(dict)
    for shard in shards:
        if shard["zero_stage"] == 3:
            flat_masters = shard["fp32_flat_groups"]
            saved = from_storable(shard["optimizer_state_dict"])
            fragments = _fragments_at_stage_3(shapes, flat_masters, ranks=len(shards))
        else:
            flat_masters = shard["single_partition_of_fp32_groups"]
            saved = from_storable(shard["base_optimizer_state"])
            fragments = _fragments_at_stages_1_and_2(shard)

        states = saved.get("state", {})
        for name, group, elements in fragments:
            master = flat_masters[group].detach()
            masters[name].parts.append(master[elements])
            for key, value in states.get(group, {}).items():
                if _has_a_value_for_each_element(value, master):
                    by_name[name].setdefault(key, SplitTensor()).parts.append(value[elements])
                else:
                    by_name[name].setdefault(key, value)

    whole_masters = {name: join(masters[name], shape) for name, shape in shapes.items()}
    return whole_masters, OptimizerState(dict(by_name), _shared_state(states), is_understood="state" in saved)


def _has_a_value_for_each_element(value: object, master: torch.Tensor) -> bool:
    """Return whether a piece of optimizer state is a flat tensor that covers the whole master, as Adam's moments do."""
    # At stages 1 and 2 the master is saved without its padding, and the state with it.
    return isinstance(value, torch.Tensor) and value.dim() == 1 and len(value) >= len(master)


def _fragments_at_stages_1_and_2(shard: dict[str, Any]) -> Iterator[_Fragment]:
    """Yield where each parameter's part lies in one rank's flat fp32 masters, as its optimizer file lists it."""
    for group, addresses in enumerate(shard["param_slice_mappings"]):
        for name, address in addresses.items():
            yield _Fragment(name, group, slice(address.start, address.start + address.numel))


def _fragments_at_stage_3(
    shapes: dict[str, torch.Size], flat_masters: list[torch.Tensor], ranks: int
) -> Iterator[_Fragment]:
    """Yield where each parameter's part lies in one rank's flat masters.

    Every rank holds an equal, padded part of each parameter, one after another.
    """
    group = 0
    offset = 0
    for name, shape in shapes.items():
        count = math.ceil(shape.numel() / ranks)
        if count > 0 and offset == flat_masters[group].numel():
            group += 1
            offset = 0
        yield _Fragment(name, group, slice(offset, offset + count))
        offset += count


def _read_frozen_parameters(model_files: list[dict[str, Any]], join: _Join) -> Weights:
    """Return the frozen parameters of a stage 3 checkpoint by name, each joined from the ranks' parts.

    They have no master, so each rank's part is in its model file.
    """
    shapes = model_files[0]["frozen_param_shapes"] or {}
    weights = {}
    for name, shape in shapes.items():
        parts = [file["frozen_param_fragments"][name].flatten() for file in model_files]
        weights[name] = join(SplitTensor(parts), shape)
    return weights
