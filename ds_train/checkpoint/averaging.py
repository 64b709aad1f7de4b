"""Averages checkpoints, at the end of a run or on request. A request also works while the run is training."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import FolderInUse, RunFolder, average_name
from ds_train.checkpoint.ledger import Average
from ds_train.checkpoint.weights import LEFT_OUT_KEY, Weights, load_file, load_weights, tie_owners
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

# The float64 sums take twice the memory of the weights, so a model is summed in about this many chunks.
_CHUNKS_PER_MODEL = 16
_MIN_CHUNK_ELEMENTS = 2**20


def _do_nothing() -> None:
    """Do nothing. This is the default for `between_reads`."""
    pass


def average_folder(path: Path, count: int, by: str = "best", *, is_in_use: bool = False) -> Average:
    """Average the best or the last checkpoints of an output folder into `model.pt.avg{count}`.

    While a run is using the folder, the file is written but the ledger is not changed.

    Args:
        path: The output folder.
        count: How many checkpoints to average.
        by: "best" or "last".
        is_in_use: True if this process holds the folder's lock. A process cannot detect its own lock.

    Returns:
        The name of the new file, and the checkpoints that went into it.

    Raises:
        UserError: If `path` is not an output folder, or has no intact checkpoint to average.
    """
    folder = RunFolder.existing(path)
    if is_in_use:
        return _average_during_training(folder, count, by)
    try:
        with folder.locked():
            made = _average_into(folder, count, by, folder.staging / average_name(count))
            recorded = _average_to_record(folder.ledger.average, made)
            folder.commit(folder.draft().updated(average=recorded))
            return made
    except FolderInUse:
        return _average_during_training(folder, count, by)


def _average_during_training(folder: RunFolder, count: int, by: str) -> Average:
    """Write a checkpoint average while a run is using the folder. Return its entry, which the ledger does not get.

    If the ledger lists a file of that name made from other checkpoints, the new file gets the suffix `.best` or
    `.last`.
    """
    name = average_name(count)
    recorded = folder.ledger.average
    if recorded and recorded.name == name and recorded.sources != folder.ledger.choose(count, by):
        name = f"{name}.{by}"
    return _average_into(folder, count, by, folder.path / name)


def _average_to_record(earlier: Average | None, made: Average) -> Average:
    """Return which of two averages the ledger should list.

    The earlier one stays, with its scores, unless the new one has overwritten its file with other weights.
    """
    if earlier is None:
        return made
    if earlier.name == made.name and earlier.sources != made.sources:
        return made
    return earlier


def _average_into(folder: RunFolder, count: int, by: str, path: Path) -> Average:
    """Average the best or last `count` checkpoints into `path`, and return the ledger entry for it.

    Raise a UserError if none can be used.
    """
    chosen = folder.ledger.choose(count, by)
    if not chosen:
        raise UserError(f"{folder.path} has no checkpoint to average yet")
    made = write_average(folder, chosen, path)
    if made is None:
        raise UserError(f"{folder.path} cannot be averaged: its {by} {count} checkpoints are missing or damaged")
    return made


def write_average(
    folder: RunFolder, chosen: Sequence[str], path: Path, between_reads: Callable[[], None] = _do_nothing
) -> Average | None:
    """Write the mean of the usable `chosen` checkpoints to `path`, and return its ledger entry.

    If none is usable, write nothing and return None. `between_reads` is called before each read of a file, and may
    raise to cancel the work.
    """
    sources = _usable_checkpoints(folder, chosen, between_reads)
    if not sources:
        return None
    paths = [folder.locate(name) for name in sources]
    contents = {"state_dict": average(paths, between_reads)}
    first = load_file(paths[0])
    if LEFT_OUT_KEY in first:
        contents[LEFT_OUT_KEY] = first[LEFT_OUT_KEY]

    path.parent.mkdir(exist_ok=True)
    with files.atomic_write(path) as temporary:
        distributed.save_tensors(contents, temporary)
    skipped = tuple(name for name in chosen if name not in sources)
    return Average(name=path.name, sources=sources, skipped=skipped)


def _usable_checkpoints(folder: RunFolder, names: Sequence[str], between_reads: Callable[[], None]) -> tuple[str, ...]:
    """Return the names of the checkpoints that are intact and have the same tensor shapes as the first intact one.

    Warn about each other one. Unfreezing a module can change which tensors a checkpoint has.
    """
    usable: list[str] = []
    for name in names:
        between_reads()
        problem = damage.check_tensor_file(folder.locate(name))
        if not problem and usable and _shapes_in_file(folder.locate(name)) != _shapes_in_file(folder.locate(usable[0])):
            problem = f"{name} does not have the same tensors as {usable[0]}"
        if problem:
            log.warning(f"{problem}, and is left out of the average")
        else:
            usable.append(name)
    return tuple(usable)


def average(paths: Sequence[Path], between_reads: Callable[[], None] = _do_nothing) -> Weights:
    """Return the element-wise mean of the weights in the files.

    The sums are in float64, a few tensors at a time. Integer tensors, such as counters, come from the first file.
    """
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
            between_reads()
            # Reopening the file for each chunk frees the memory-mapped pages that the last chunk read.
            weights = load_weights(path)
            if _shapes(weights) != _shapes(first):
                raise UserError(f"{path} and {paths[0]} hold different tensors, and cannot be averaged")
            for name, total in sums.items():
                total.add_(weights[name].flatten())
        for name, total in sums.items():
            mean = total.div_(len(paths))
            averaged[name].copy_(mean.view(first[name].shape))

    # Tied names share one tensor, so that they stay tied in the file. Other kinds of value are copied as they are.
    result = dict(first)
    for name, owner in owners.items():
        result[name] = averaged[owner]
    return result


def _shapes_in_file(path: Path) -> dict[str, object]:
    """Return the shape of each tensor in a weight file, by name."""
    return _shapes(load_weights(path))


def _shapes(weights: Weights) -> dict[str, object]:
    """Return each tensor's shape by name, with None for a value that is not a tensor."""
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def _chunks(sizes: dict[str, int]) -> list[dict[str, int]]:
    """Split a {tensor name: size} dict into a list of such dicts, each with about the same number of elements."""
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
    """Return, for each name, a flat view of `scratch` that has the given size and is filled with zeros."""
    used = scratch[: sum(sizes.values())]
    used.zero_()
    pieces = used.split(list(sizes.values()))
    return dict(zip(sizes, pieces, strict=True))
