"""`ds-train average`."""

import argparse
from pathlib import Path

from ds_train.checkpoint.averaging import average_folder
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.settings import TrainSettings
from ds_train.log import log


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.output_dir
    count = arguments.n or _count_from_recipe(folder)
    average = average_folder(folder, count, arguments.by)
    log.info(f"wrote {folder / average.name}, the mean of {', '.join(average.sources)}")
    return 0


def _count_from_recipe(folder: Path) -> int:
    """The run's `avg_nbest_model`, or the default if it gave none or turned averaging off."""
    recipe = RunFolder.existing(folder).recipe()
    train_conf = recipe.get("train_conf") or {}
    count = train_conf.get("avg_nbest_model") or TrainSettings().avg_nbest_model
    return int(count)
