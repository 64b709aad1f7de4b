"""Saving, logging and printing on rank 0 only."""

import builtins
import csv
import logging
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ds_train.distributed.group import (
    is_master,
)

_plain_print = builtins.print


def save_on_master(value: object, path: str | Path) -> None:
    """Save a value with `torch.save` on rank 0. Other ranks do nothing.

    Args:
        value: Anything that `torch.save` takes.
        path: The file to write.
    """
    if is_master():
        save_tensors(value, Path(path))


def save_tensors(value: object, path: Path) -> None:
    """Save a value as `torch.save` does, but raise an OSError on a full disk. torch's own writer hides the cause."""
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write_csv_on_master(row: Mapping[str, object], path: str | Path) -> None:
    """Append a row to a CSV file on rank 0. Other ranks do nothing.

    Args:
        row: The values by column name. A new column is added to the header and to the earlier rows.
        path: The file, which is created if it does not exist.
    """
    if not is_master():
        return
    path = Path(path)
    path.touch()
    with path.open("r+", newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        old_columns = list(reader.fieldnames or [])
        columns = list(dict.fromkeys([*old_columns, *row]))  # each name once, with the row's new ones last
        writer = csv.DictWriter(file, columns)
        if columns == old_columns:
            file.seek(0, os.SEEK_END)
        else:
            old_rows = list(reader)
            file.seek(0)
            writer.writeheader()
            writer.writerows(old_rows)
        writer.writerow(row)


class RankLogger(logging.LoggerAdapter):
    """A standard logger that can also log on rank 0 alone. `get_logger` makes one."""

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        """Pass a log call's message and arguments on unchanged."""
        return msg, kwargs  # the base class would drop the caller's `extra`

    def info_on_master(self, message: object, *args: object) -> None:
        """Log at level INFO, on rank 0 only."""
        if is_master():
            self.info(message, *args)


def get_logger(name: str) -> RankLogger:
    """Return the standard logger of that name, with the added method `info_on_master`."""
    return RankLogger(logging.getLogger(name), {})


def print_on_master_only(enabled: bool = True, *, time_stamps: bool = True) -> None:
    """Make `print` silent on all ranks but rank 0, unless it is called with `force=True`.

    Args:
        enabled: False restores the usual `print`.
        time_stamps: Put the time in front of each line.
    """

    def print_on_master(*values: object, force: bool = False, **options: Any) -> None:
        if not (force or is_master()):
            return
        if time_stamps:
            _plain_print(f"[{datetime.now():%H:%M:%S}]", *values, **options)
        else:
            _plain_print(*values, **options)

    if enabled:
        builtins.print = print_on_master
    else:
        builtins.print = _plain_print
