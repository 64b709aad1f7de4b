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
    def __init__(self) -> None:
        self._size = 0
        self._speed = SmoothedValue()

    def before_train(self, run: Run) -> None:
        self._path = run.output_dir / METRICS
        files.rewind(self._path, self._size)
        self._path.touch()

    def after_step(self, run: Run, report: StepReport) -> None:
        seconds = report.seconds["total_time"]
        self._speed.update(report.audio_seconds / seconds, seconds)
        if report.is_logged:
            running = {
                f"{name}_avg_slice": report.slice_stats[name] for name in ("loss", "acc") if name in report.slice_stats
            }
            scale = {"loss_scale": report.loss_scale} if report.loss_scale != 1 else {}
            extras = {
                "lr": report.lr,
                "grad_norm": report.grad_norm,
                "audio_seconds_per_second": self._speed.global_avg,
            }
            self._write(run, "train", {"loss": None, **report.stats, **running, **scale, **extras})
            self._speed = SmoothedValue()

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        self._write(run, "val", {**report.stats, "set": report.set_name, "utterances": report.utterances})

    def state_dict(self) -> dict[str, Any]:
        files.flush(self._path)
        return {"size": self._path.stat().st_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size = state["size"]

    def _write(self, run: Run, kind: str, values: dict[str, Any]) -> None:
        place = {"kind": kind, "epoch": run.progress.epoch_number, "step": run.progress.step}
        # JSON has no NaN. A model's stat must not replace the record's own keys.
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(place | finite | place) + "\n")


class MetricsCsv(Hook):
    """One row an epoch."""

    def before_train(self, run: Run) -> None:
        self._path = run.output_dir / "metrics.csv"
        if self._path.exists():
            with self._path.open(newline="", encoding="utf-8") as file:
                rows = list(csv.DictReader(file))
            with files.atomic_write(self._path) as temporary:
                temporary.touch()
                for row in rows:
                    is_whole = None not in row.values() and row.get("epoch", "").isdigit()
                    if is_whole and int(row["epoch"]) <= run.progress.epoch:
                        distributed.write_csv_on_master(row, temporary)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        place = {"epoch": run.progress.epoch_number, "step": run.progress.step}
        distributed.write_csv_on_master(place | epoch_columns(report), self._path)


def epoch_columns(report: EpochReport) -> dict[str, float | None]:
    by_source: dict[str, Mapping[str, float | None]] = {"train": report.train, **report.validation}
    return {f"{source}/{name}": value for source, stats in by_source.items() for name, value in stats.items()}
