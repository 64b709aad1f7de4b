"""`ds-train average`: averages the checkpoints of an output folder."""

import argparse
from contextlib import suppress
from pathlib import Path

from ds_train.checkpoint.averaging import average_folder
from ds_train.checkpoint.folder import FolderInUse, RunFolder
from ds_train.config.settings import TrainSettings
from ds_train.utils.log import log, quietly


def run(arguments: argparse.Namespace) -> int:
    """Write the average of the best or last checkpoints, and return the exit code."""
    folder = arguments.output_dir
    count = arguments.n or _count_from_recipe(folder)
    average = average_folder(folder, count, arguments.by)
    log.info(f"wrote {folder / average.name}, the mean of {', '.join(average.sources)}")
    _refresh_library_copy(RunFolder(folder), average.name)
    return 0


def _refresh_library_copy(folder: RunFolder, replaced: str) -> None:
    """Rewrite model.safetensors from the recommended checkpoint, if it was a copy of the average just replaced."""
    made_from = folder.ledger.library_copy
    if made_from is None or made_from.name != replaced:
        return
    with quietly():  # these import DeepSpeed, which is slow, and prints
        from ds_train import backends
        from ds_train.resume.repairing import copy_recommended_weights

    backend = backends.for_output_folder(folder)
    copy = backend and backend.library_weights(folder.path)
    if copy:
        with suppress(FolderInUse), folder.locked():  # a run that holds the folder writes the copy itself
            copy_recommended_weights(folder, copy)


def _count_from_recipe(folder: Path) -> int:
    """Return the run's `avg_nbest_model`, or the default if the run gave none or turned averaging off."""
    recipe = RunFolder.existing(folder).recipe()
    train_conf = recipe.get("train_conf") or {}
    count = train_conf.get("avg_nbest_model") or TrainSettings().avg_nbest_model
    return int(count)
