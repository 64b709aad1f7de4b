"""Writes metrics.csv, for spreadsheets.

Users may save the file again, so the reader accepts a spreadsheet's changes.
"""

import csv
import io
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import METRICS, METRICS_CSV
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run
from ds_train.utils import files
from ds_train.utils.log import log
from ds_train.utils.text import decode

Row = dict[str, Any]

_HEADER = re.compile(r'^[ "]*epoch[ "]*([,;\t])', re.IGNORECASE | re.MULTILINE)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"(\d+)(\.0*)?")
_STARTS_OF_A_FORMULA = ("=", "+", "-", "@")


class MetricsCsv(Hook):
    """Writes one row for each epoch. Resuming drops the rows after the checkpoint, so that no epoch appears twice."""

    def __init__(self) -> None:
        self._row_count = 0

    def before_train(self, run: Run) -> None:
        """Cut the CSV file back to what it held at the checkpoint that the run resumes from."""
        self._path = run.output_dir / METRICS_CSV
        rows = self._rows_up_to(run.progress.epoch)
        if len(rows) < self._row_count:
            log.warning(f"{self._path} has only {len(rows)} of its {self._row_count} rows; {METRICS} has the scores")
        self._row_count = len(rows)
        if self._path.exists():
            _write_rows(self._path, rows)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Add a row with the epoch's training and validation stats to metrics.csv."""
        epoch = run.progress.epoch_number
        row: Row = {"epoch": epoch, "step": run.progress.step}
        for name, value in epoch_columns(report).items():
            row[_escape_formula(name)] = value

        rows = [*self._rows_up_to(epoch - 1), row]
        _write_rows(self._path, rows)
        self._row_count = len(rows)

    def state_dict(self) -> dict[str, Any]:
        """Return the number of rows, so that a resumed run can tell if some are missing."""
        return {"rows": self._row_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the number of rows that metrics.csv had at the checkpoint."""
        self._row_count = state["rows"]

    def _rows_up_to(self, epoch: int) -> list[Row]:
        """Read metrics.csv, and return its rows up to and including this epoch.

        If it holds anything but complete rows of epochs, first copy it to `metrics.csv.orig`.
        """
        if not self._path.exists():
            return []
        # In a legacy encoding the numbers are still readable, and a garbled name becomes a separate column.
        text = decode(self._path.read_bytes(), errors="backslashreplace")
        try:
            rows, is_all_read = _parse(text.strip())
        except csv.Error:
            rows = []
            is_all_read = False
        if not is_all_read:
            copy = shutil.copyfile(self._path, files.unused_name(self._path, ".orig"))
            log.warning(f"{self._path} has lines that are not complete rows of epochs; a copy is kept in {copy.name}")
        return [row for row in rows if row["epoch"] <= epoch]


def epoch_columns(report: EpochReport) -> dict[str, float | None]:
    """Return an epoch's training and validation stats as one dict, with keys such as `train/loss` and `valid/cer`."""
    stats_by_source: dict[str, Mapping[str, float | None]] = {"train": report.train}
    for set_name, stats in report.validation.items():
        if set_name == "train":
            set_name = "val_train"  # or it would replace the training stats
        stats_by_source[set_name] = stats

    columns = {}
    for source, source_stats in stats_by_source.items():
        for name, value in source_stats.items():
            columns[f"{source}/{name}"] = value
    return columns


def _parse(text: str) -> tuple[list[Row], bool]:
    """Parse the text of metrics.csv. Return a dict for each epoch's row, and whether the text holds nothing else."""
    header = _HEADER.search(text)
    if header is None:
        return [], not text
    delimiter = header[1]
    above_header = text[: header.start()].strip()
    is_all_read = above_header in ("", f"sep={delimiter}")

    names, *lines = csv.reader(io.StringIO(text[header.start() :], newline=None), delimiter=delimiter)
    columns = ["epoch", *(_escape_formula(name.strip()) for name in names[1:])]
    rows = []
    for cells in lines:
        if not any(cell.strip() for cell in cells):
            continue
        epoch = _WHOLE_NUMBER.fullmatch(cells[0].strip())
        if epoch is None or len(cells) != len(columns):
            is_all_read = False
            continue
        row: Row = dict(zip(columns, map(_with_decimal_point, cells), strict=True))
        rows.append(row | {"epoch": int(epoch[1])})
    return rows, is_all_read


def _with_decimal_point(cell: str) -> str:
    """Return the cell's text with a decimal comma replaced: "0,5" becomes "0.5". Other cells are unchanged."""
    if _DECIMAL_COMMA.fullmatch(cell):
        return cell.replace(",", ".")
    return cell


def _escape_formula(name: str) -> str:
    """Put an apostrophe before a column name that a spreadsheet would run as a formula."""
    if name.lstrip().startswith(_STARTS_OF_A_FORMULA):
        return f"'{name}"
    return name


def _write_rows(path: Path, rows: list[Row]) -> None:
    """Replace the CSV file atomically with these rows, under a header of all their columns."""
    columns = dict.fromkeys(name for row in rows for name in row)
    with files.atomic_write(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns))
        if rows:
            writer.writeheader()
        writer.writerows(rows)
