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

# The float64 sums take twice the memory of the weights, so a model is summed in about this many chunks.
_CHUNKS_PER_MODEL = 16
_MIN_CHUNK_ELEMENTS = 2**20


def average_folder(path: Path, count: int, by: str = "best", *, is_in_use: bool = False) -> Average:
    """Average the `count` best or last checkpoints of an output folder into `model.pt.avg{count}`.

    While a run holds the folder, the file is written and the ledger is left alone. `is_in_use` is for the process
    that holds the folder's lock, which would not stop itself.
    """
    folder = RunFolder.existing(path)
    if is_in_use:
        return _average_into(folder, count, by, path)
    try:
        with folder.locked():
            made = _average_into(folder, count, by, folder.staging)
            recorded = _average_to_record(folder.ledger.average, made)
            folder.commit(folder.draft().updated(average=recorded))
            return made
    except FolderInUse:
        return _average_into(folder, count, by, path)


def _average_to_record(earlier: Average | None, made: Average) -> Average:
    """The run's own average keeps its scores, unless the new one has just replaced its file with something else."""
    if earlier is None:
        return made
    if earlier.name == made.name and earlier.sources != made.sources:
        return made
    return earlier


def _average_into(folder: RunFolder, count: int, by: str, destination: Path) -> Average:
    sources = folder.ledger.choose(count, by)
    if not sources:
        raise UserError(f"{folder.path} has no checkpoint to average yet")
    paths = [folder.locate(source) for source in sources]
    name = average_name(count)
    write_average(paths, destination / name)
    return Average(name=name, sources=sources)


def write_average(sources: Sequence[Path], path: Path) -> None:
    weights = average(sources)
    path.parent.mkdir(exist_ok=True)
    with files.atomic_write(path) as temporary:
        distributed.save_tensors({"state_dict": weights}, temporary)


def average(paths: Sequence[Path]) -> Weights:
    """The mean of the files, summed in float64 a few tensors at a time. Counters are the first file's."""
    first = load_weights(paths[0])
    owners = tie_owners(first)

    averaged: Weights = {}
    sizes: dict[str, int] = {}  # of the tensors to sum
    for name, owner in owners.items():
        if name != owner:
            continue
        tensor = first[name]
        if tensor.is_floating_point():
            averaged[name] = torch.empty_like(tensor)
            sizes[name] = tensor.numel()
        else:
            averaged[name] = tensor.clone()

    chunks = _chunks(sizes)
    largest_chunk = max(sum(chunk.values()) for chunk in chunks)
    scratch = torch.empty(largest_chunk, dtype=torch.float64)
    for chunk in chunks:
        sums = _zeroed_views(scratch, chunk)
        for path in paths:
            # Opening the file anew for each chunk lets go of the pages that the last chunk read.
            weights = load_weights(path)
            if _shapes(weights) != _shapes(first):
                raise UserError(f"{path} and {paths[0]} hold different tensors, and cannot be averaged")
            for name, total in sums.items():
                total.add_(weights[name].flatten())
        for name, total in sums.items():
            mean = total.div_(len(paths))
            averaged[name].copy_(mean.view(first[name].shape))

    # Tied names get one tensor, so that they are still tied in the file. What is not a tensor stays as it is.
    result = dict(first)
    for name, owner in owners.items():
        result[name] = averaged[owner]
    return result


def _shapes(weights: Weights) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def _chunks(sizes: dict[str, int]) -> list[dict[str, int]]:
    """Split the tensors' sizes into groups with about the same number of elements."""
    limit = max(_MIN_CHUNK_ELEMENTS, sum(sizes.values()) // _CHUNKS_PER_MODEL)
    chunks: list[dict[str, int]] = [{}]
    filled = 0
    for name, size in sizes.items():
        if filled >= limit:
            chunks.append({})
            filled = 0
        chunks[-1][name] = size
        filled += size
    return chunks


def _zeroed_views(scratch: torch.Tensor, sizes: dict[str, int]) -> dict[str, torch.Tensor]:
    """A flat piece of `scratch` for each name, filled with zeros."""
    used = scratch[: sum(sizes.values())]
    used.zero_()
    pieces = used.split(list(sizes.values()))
    return dict(zip(sizes, pieces, strict=True))
