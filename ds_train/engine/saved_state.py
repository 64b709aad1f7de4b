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
        """Return `count` elements from `start` on, joined from the parts that hold them."""
        taken = []
        for part in self.parts:
            taken.append(part[max(0, start) : max(0, start + count)])
            start -= len(part)
        return torch.cat(taken)

    def read_whole(self, shape: torch.Size) -> torch.Tensor:
        """Join the parts, drop the padding after the first `shape.numel()` elements, and reshape to `shape`."""
        return self.read(0, shape.numel()).view(shape)


@dataclass(frozen=True)
class OptimizerState:
    """An optimizer's state, by parameter name."""

    # torch's state for each. Read from ZeRO's shards, what has a value for each element is a `SplitTensor`.
    by_name: dict[str, dict[str, Any]] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # what `optimizer.state` holds for no one parameter
    state_dict: dict[str, Any] | None = None  # from stage 0, as the optimizer gave it
    is_understood: bool = True  # false if it was not in torch's form, so that the first two are empty

    @classmethod
    def from_unsharded(cls, states: dict[str, dict[str, Any]]) -> "OptimizerState":
        """Wrap torch's own optimizer state, given by parameter name."""
        return cls(states)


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


def engine_record(extras: dict[str, Any]) -> dict[str, Any]:
    """Return the dict that `Engine.save` put in a checkpoint, such as the ZeRO stage.

    It is empty for another trainer's.
    """
    return extras.get(CLIENT_KEY, {}).get("engine", {})
