"""Averages checkpoints: at the end of a run, or on request, whether or not the run is still going."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import FolderInUse, RunFolder, average_name
from ds_train.checkpoint.ledger import Average
from ds_train.checkpoint.weights import Weights, load_weights, tie_owners
from ds_train.errors import UserError


def average_folder(path: Path, count: int, by: str = "best", *, is_in_use: bool = False) -> Average:
    """`is_in_use` is for the process that holds the folder's lock, which would not stop itself."""
    folder = RunFolder.existing(path)
    if is_in_use:
        return _write(folder, count, by, path)
    try:
        with folder.locked():
            made = _write(folder, count, by, folder.staging)
            # The run's own average keeps its scores, unless this one has just replaced it with something else.
            earlier = folder.ledger.average
            keeps_earlier = earlier and (earlier.name != made.name or earlier.sources == made.sources)
            folder.commit(folder.draft().updated(average=earlier if keeps_earlier else made))
            return made
    except FolderInUse:
        return _write(folder, count, by, path)


def _write(folder: RunFolder, count: int, by: str, destination: Path) -> Average:
    sources = folder.ledger.choose(count, by)
    if not sources:
        raise UserError(f"{folder.path} has no checkpoint to average yet")
    write_average([folder.locate(name) for name in sources], destination / average_name(count))
    return Average(name=average_name(count), sources=sources)


def write_average(sources: Sequence[Path], path: Path) -> None:
    weights = average(sources)
    path.parent.mkdir(exist_ok=True)
    with files.atomic_write(path) as temporary:
        distributed.save_tensors({"state_dict": weights}, temporary)


def average(paths: Sequence[Path]) -> Weights:
    """The mean of the files, summed in float64 a few tensors at a time. Counters are the first file's."""
    first = load_weights(paths[0])
    owners = tie_owners(first)
    own = {name: first[name] for name, owner in owners.items() if name == owner}
    averaged = {name: torch.empty_like(x) if x.is_floating_point() else x.clone() for name, x in own.items()}
    chunks = _chunks([name for name, tensor in own.items() if tensor.is_floating_point()], own)
    scratch = torch.empty(max(sum(own[name].numel() for name in chunk) for chunk in chunks), dtype=torch.float64)
    for chunk in chunks:
        sizes = [own[name].numel() for name in chunk]
        sums = dict(zip(chunk, scratch[: sum(sizes)].zero_().split(sizes), strict=True))
        for path in paths:
            # Opening the file anew for each chunk lets go of the pages that the last chunk read.
            weights = load_weights(path)
            if _shapes(weights) != _shapes(first):
                raise UserError(f"{path} and {paths[0]} hold different tensors, and cannot be averaged")
            for name, total in sums.items():
                total.add_(weights[name].flatten())
        for name, total in sums.items():
            averaged[name].copy_(total.div_(len(paths)).view(own[name].shape))
    return {name: averaged[owners[name]] if name in owners else value for name, value in first.items()}


def _shapes(weights: Weights) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def _chunks(names: list[str], weights: Weights, parts: int = 16) -> list[list[str]]:
    limit = max(2**20, sum(weights[name].numel() for name in names) // parts)
    chunks: list[list[str]] = [[]]
    size = 0
    for name in names:
        if size >= limit:
            chunks.append([])
            size = 0
        chunks[-1].append(name)
        size += weights[name].numel()
    return chunks
