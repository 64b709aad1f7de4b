"""metrics.jsonl and metrics.csv. Resuming cuts them back to the checkpoint, so that no step shows twice."""

import csv
import math
from collections.abc import Mapping
from typing import Any

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import METRICS
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, StepReport, ValidationReport
from ds_train.metrics.meters import SmoothedValue
from ds_train.text import json_line


class MetricsJsonl(Hook):
    """Writes metrics.jsonl, which the report draws: a record for each logged step and each validation."""

    def __init__(self) -> None:
        self._saved_size = 0  # of the file, at the checkpoint that the run resumes from
        self._speed = SmoothedValue()  # since the last record

    def before_train(self, run: Run) -> None:
        self._path = run.output_dir / METRICS
        files.rewind(self._path, self._saved_size)
        self._path.touch()

    def after_step(self, run: Run, report: StepReport) -> None:
        seconds = report.seconds["total_time"]
        self._speed.update(report.audio_seconds / seconds, seconds)
        if not report.is_logged:
            return

        # The loss comes first, and is in the record even if the step has none.
        values: dict[str, Any] = {"loss": None, **report.stats}
        for name in ("loss", "acc"):
            if name in report.slice_stats:
                values[f"{name}_avg_slice"] = report.slice_stats[name]
        if report.loss_scale != 1:
            values["loss_scale"] = report.loss_scale
        values["lr"] = report.lr
        values["grad_norm"] = report.grad_norm
        values["audio_seconds_per_second"] = self._speed.global_avg
        self._write(run, "train", values)
        self._speed = SmoothedValue()

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        self._write(run, "val", {**report.stats, "set": report.set_name, "utterances": report.utterances})

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint must not record a size that a power cut could take back.
        files.flush(self._path)
        return {"size": self._path.stat().st_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_size = state["size"]

    def _write(self, run: Run, kind: str, values: dict[str, Any]) -> None:
        record: dict[str, Any] = {"kind": kind, "epoch": run.progress.epoch_number, "step": run.progress.step}
        for key, value in values.items():
            if key in record:  # a model's stat must not replace the record's own keys
                continue
            if isinstance(value, float) and not math.isfinite(value):
                record[key] = None  # JSON has no NaN
            else:
                record[key] = value
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(record) + "\n")


class MetricsCsv(Hook):
    """Writes metrics.csv, for spreadsheets: one row an epoch."""

    def before_train(self, run: Run) -> None:
        self._path = run.output_dir / "metrics.csv"
        if self._path.exists():
            self._drop_rows_after(run.progress.epoch)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        position = {"epoch": run.progress.epoch_number, "step": run.progress.step}
        distributed.write_csv_on_master(position | epoch_columns(report), self._path)

    def _drop_rows_after(self, epoch: int) -> None:
        with self._path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        with files.atomic_write(self._path) as temporary:
            temporary.touch()  # there may be no row to keep
            for row in rows:
                # A run that was killed can leave half a row, whose missing cells are read as None.
                is_whole = None not in row.values() and row.get("epoch", "").isdigit()
                if is_whole and int(row["epoch"]) <= epoch:
                    distributed.write_csv_on_master(row, temporary)


def epoch_columns(report: EpochReport) -> dict[str, float | None]:
    """An epoch's stats under names such as `train/loss` and `valid/cer`."""
    stats_by_source: dict[str, Mapping[str, float | None]] = {"train": report.train, **report.validation}
    columns = {}
    for source, stats in stats_by_source.items():
        for name, value in stats.items():
            columns[f"{source}/{name}"] = value
    return columns
