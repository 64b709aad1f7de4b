"""Averages an output folder's checkpoints on request, whether or not its run is still going."""

from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import FolderInUse, RunFolder, average_name
from ds_train.checkpoint.ledger import Average
from ds_train.checkpoint.weights import average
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
            folder.commit(folder.draft().but(average=earlier if keeps_earlier else made))
            return made
    except FolderInUse:
        return _write(folder, count, by, path)


def _write(folder: RunFolder, count: int, by: str, destination: Path) -> Average:
    sources = folder.ledger.choose(count, by)
    if not sources:
        raise UserError(f"{folder.path} has no checkpoint to average yet")
    weights = average([folder.locate(name) for name in sources])
    destination.mkdir(exist_ok=True)
    with files.replacing(destination / average_name(count)) as temporary:
        distributed.save_tensors({"state_dict": weights}, temporary)
    return Average(name=average_name(count), sources=sources)
