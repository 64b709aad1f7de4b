"""Writes blends: linear interpolations between a run's starting weights and its tuned weights."""

from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint.weights import LEFT_OUT_KEY, Weights, load_file, load_weights, tie_owners

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # the fractions of the tuned weights that are tried


def write_blend(start: Weights, tuned_file: Path, share: float, path: Path) -> None:
    """Write `(1 - share) * start + share * tuned` to `path`, with the tuned file's tensor names and ties."""
    tuned = load_weights(tuned_file)
    blended = dict(tuned)
    for name, owner in tie_owners(tuned).items():
        if name == owner:
            blended[name] = _blend(start[name], tuned[name], share)
        else:
            blended[name] = blended[owner]

    contents = {"state_dict": blended}
    left_out = load_file(tuned_file).get(LEFT_OUT_KEY)
    if left_out:
        contents[LEFT_OUT_KEY] = left_out
    path.parent.mkdir(exist_ok=True)
    distributed.save_tensors(contents, path)


def _blend(start: torch.Tensor, tuned: torch.Tensor, share: float) -> torch.Tensor:
    """Return `(1 - share) * start + share * tuned`. An integer tensor keeps its tuned value, unless `share` is 0."""
    if share == 0:
        return start.to(tuned.dtype, copy=True)
    if not tuned.is_floating_point():  # a counter
        return tuned
    return torch.lerp(start.to(tuned.dtype), tuned, share)
