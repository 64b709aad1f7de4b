"""`ds-train average`."""

import argparse
from pathlib import Path

from ds_train.checkpoint.averaging import average_folder
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.settings import TrainSettings
from ds_train.log import log


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.output_dir
    made = average_folder(folder, arguments.n or _recipes_count(folder), arguments.by)
    log.info(f"wrote {folder / made.name}, the mean of {', '.join(made.sources)}")
    return 0


def _recipes_count(folder: Path) -> int:
    train_conf = RunFolder.existing(folder).recipe().get("train_conf") or {}
    return int(train_conf.get("avg_nbest_model") or TrainSettings().avg_nbest_model)
