"""Reads DeepSpeed's shards as whole named tensors, whatever stage and world size wrote them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from ds_train.checkpoint.weights import Weights, load_file
from ds_train.errors import UserError

CLIENT_KEY = "ds_train"
_DEEPSPEEDS_PLAIN_CLASSES: list[Any] = [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]


@dataclass(frozen=True)
class Pieces:
    """A flat tensor that lies in several mapped files."""

    parts: list[torch.Tensor] = field(default_factory=list)

    def read(self, start: int, count: int) -> torch.Tensor:
        taken = []
        for part in self.parts:
            taken.append(part[max(0, start) : max(0, start + count)])
            start -= len(part)
        return torch.cat(taken)


@dataclass(frozen=True)
class OptimizerState:
    moments: dict[str, dict[str, Pieces]] = field(default_factory=dict)  # state key -> parameter -> values
    scalars: dict[str, Any] = field(default_factory=dict)  # such as the step count, alike for all parameters

    @classmethod
    def of(cls, states: dict[str, dict[str, Any]]) -> "OptimizerState":
        """From an unsharded optimizer's state, by parameter name."""
        result = cls()
        tensors = [item for state in states.values() for item in state.items() if isinstance(item[1], torch.Tensor)]
        elementwise = {key for key, value in tensors if value.dim()}
        for name, state in states.items():
            for key, value in state.items():
                if key in elementwise:
                    result.moments.setdefault(key, {})[name] = Pieces([value.flatten()])
                elif value is not None:
                    result.scalars[key] = max(value, result.scalars.get(key, value))
        return result


@dataclass(frozen=True)
class SavedState:
    weights: Weights
    optimizer: OptimizerState | None
    extras: dict[str, Any]  # everything else in the model's file, client state included


def read_shards(folder: Path) -> SavedState:
    """Unlike DeepSpeed's own loader, this runs no pickled code."""
    with torch.serialization.safe_globals(_DEEPSPEEDS_PLAIN_CLASSES):
        models = [load_file(path) for path in _by_rank(folder, "*model_states.pt")]
        shards = [load_file(path)["optimizer_state_dict"] for path in _by_rank(folder, "*optim_states.pt")]
    if not models:
        raise UserError(f"{folder} holds no DeepSpeed checkpoint")
    model = models[0]
    if model.get("param_shapes") and len(shards) != model["dp_world_size"]:
        raise UserError(f"{folder} holds the shards of {len(shards)} of its {model['dp_world_size']} ranks")
    weights = dict(model["module"])
    masters, optimizer = _read_zero(model, shards) if shards else _read_unsharded(model)
    weights |= masters
    if shards and shards[0]["zero_stage"] == 3:
        for name, shape in (model["frozen_param_shapes"] or {}).items():
            fragments = Pieces([each["frozen_param_fragments"][name].flatten() for each in models])
            weights[name] = fragments.read(0, shape.numel()).view(shape)
    ties = model.get(CLIENT_KEY, {}).get("engine", {}).get("ties", model.get("shared_params") or {})
    weights |= {alias: weights[owner] for alias, owner in ties.items()}
    return SavedState(weights, optimizer, model)


def _by_rank(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        folder.glob(pattern), key=lambda path: [int(digits) for digits in re.findall(r"rank_(\d+)", path.name)]
    )


def _read_unsharded(model: dict[str, Any]) -> tuple[Weights, OptimizerState | None]:
    names = model.get(CLIENT_KEY, {}).get("engine", {}).get("trained")
    if names is None:
        return {}, None
    saved, masters = model["optimizer"], {}
    if "fp32_groups" in saved:
        flat = (master.detach() for group in saved["fp32_groups"] for master in group)
        saved, masters = saved["optimizer_state_dict"], dict(zip(names, flat, strict=True))
    return masters, OptimizerState.of({names[number]: state for number, state in saved["state"].items()})


def _read_zero(model: dict[str, Any], shards: list[dict[str, Any]]) -> tuple[Weights, OptimizerState]:
    shapes = {name: shape for group in model["param_shapes"] for name, shape in group.items()}
    masters: dict[str, Pieces] = defaultdict(Pieces)
    optimizer = OptimizerState()
    for shard in shards:
        is_stage_3 = shard["zero_stage"] == 3
        flats = shard["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]
        states = shard["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"]["state"]
        layout = _stage_3_layout(shapes, flats, len(shards)) if is_stage_3 else _stage_2_layout(shard)
        for name, group, span in layout:
            masters[name].parts.append(flats[group].detach()[span])
            for key, value in states.get(group, {}).items():
                if isinstance(value, torch.Tensor) and value.dim():
                    optimizer.moments.setdefault(key, {}).setdefault(name, Pieces()).parts.append(value[span])
                elif value is not None:
                    optimizer.scalars[key] = value
    return {name: masters[name].read(0, shape.numel()).view(shape) for name, shape in shapes.items()}, optimizer


def _stage_2_layout(shard: dict[str, Any]) -> Iterator[tuple[str, int, slice]]:
    for group, addresses in enumerate(shard["param_slice_mappings"]):
        for name, address in addresses.items():
            yield name, group, slice(address.start, address.start + address.numel)


def _stage_3_layout(
    shapes: dict[str, torch.Size], flats: list[torch.Tensor], ranks: int
) -> Iterator[tuple[str, int, slice]]:
    """Every rank holds an equal, padded part of each parameter, one after another."""
    group, offset = 0, 0
    for name, shape in shapes.items():
        count = -(-shape.numel() // ranks)
        if count and offset == flats[group].numel():
            group, offset = group + 1, 0
        yield name, group, slice(offset, offset + count)
        offset += count
