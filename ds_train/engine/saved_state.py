"""A checkpoint in a form that does not depend on the ZeRO stage or the world size that wrote it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ds_train.checkpoint.weights import Weights

# A checkpoint holds our own state under this key, in two parts: "engine" and "run".
CLIENT_KEY = "ds_train"


@dataclass(frozen=True)
class SplitTensor:
    """A flat tensor whose parts lie in several mapped files. Only what is read costs memory."""

    parts: list[torch.Tensor] = field(default_factory=list)

    def read(self, start: int, count: int) -> torch.Tensor:
        taken = []
        for part in self.parts:
            taken.append(part[max(0, start) : max(0, start + count)])
            start -= len(part)
        return torch.cat(taken)

    def read_whole(self, shape: torch.Size) -> torch.Tensor:
        """Without any padding at the end."""
        return self.read(0, shape.numel()).view(shape)


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's state, by parameter name."""

    moments: dict[str, dict[str, SplitTensor]] = field(default_factory=dict)  # such as "exp_avg" -> name -> values
    scalars: dict[str, Any] = field(default_factory=dict)  # such as "step", alike for all parameters

    @classmethod
    def from_unsharded(cls, states: dict[str, dict[str, Any]]) -> "OptimizerState":
        """`states` has torch's state for each parameter name."""
        # A parameter that is itself a scalar has moments without dimensions, so the other parameters decide.
        moment_keys: set[str] = set()
        for state in states.values():
            moment_keys.update(key for key, value in state.items() if is_moment(value))

        result = cls()
        for name, state in states.items():
            for key, value in state.items():
                if key in moment_keys:
                    result.append_moment(key, name, value.flatten())
                elif value is not None:
                    # A parameter that sometimes had no gradient has counted fewer steps.
                    result.scalars[key] = max(value, result.scalars.get(key, value))
        return result

    def append_moment(self, key: str, name: str, part: torch.Tensor) -> None:
        by_name = self.moments.setdefault(key, {})
        by_name.setdefault(name, SplitTensor()).parts.append(part)


@dataclass(frozen=True)
class SavedState:
    """What a run resumes from: read from shards, or from a single file."""

    weights: Weights
    optimizer: OptimizerState | None
    extras: dict[str, Any]  # everything else in the model's file


@dataclass(frozen=True)
class WrittenShards:
    """What one rank wrote in a save."""

    sizes: dict[str, int] = field(default_factory=dict)  # by file name
    errors: list[OSError] = field(default_factory=list)


def is_moment(value: object) -> bool:
    """Whether this piece of an optimizer's state has a value for each element."""
    return isinstance(value, torch.Tensor) and value.dim() > 0


def engine_record(extras: dict[str, Any]) -> dict[str, Any]:
    """What `Engine.save` noted. It is empty for a checkpoint of another trainer."""
    return extras.get(CLIENT_KEY, {}).get("engine", {})
