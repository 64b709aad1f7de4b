"""Writes metrics.jsonl. Resuming truncates it to the checkpoint, so that no step appears twice."""

import math
from typing import Any

from ds_train.checkpoint.folder import METRICS
from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, StepReport, ValidationReport
from ds_train.metrics.meters import SmoothedValue
from ds_train.monitoring.report.runs import INTERVAL_MEAN
from ds_train.utils import files
from ds_train.utils.log import log
from ds_train.utils.text import json_line, read_json_objects


class MetricsJsonl(Hook):
    """Appends a record to metrics.jsonl for each logged step and each validation. The report plots these."""

    def __init__(self) -> None:
        self._saved_size = 0  # of the file, at the checkpoint that the run resumes from
        self._speed = SmoothedValue()  # since the last record
        self._sums: dict[str, tuple[float, int]] = {}  # since the last record: each stat's sum and step count

    def before_train(self, run: Run) -> None:
        """Create metrics.jsonl, or cut it back to what it held at the checkpoint that the run resumes from."""
        self._path = run.output_dir / METRICS
        self._path.touch()
        if self._matches_checkpoint():
            files.rewind(self._path, self._saved_size)
        else:
            log.warning(f"{self._path} has been changed or cut short since the last save, so the curves may have a gap")
            self._keep_records_up_to(run.progress.step)

    def after_step(self, run: Run, report: StepReport) -> None:
        """Add the step's stats to the running means, and append a record to metrics.jsonl if the step is logged."""
        seconds = report.seconds["total_time"]
        self._speed.update(report.audio_seconds / seconds, seconds)
        for name, value in report.stats.items():
            if math.isfinite(value):
                total, steps = self._sums.get(name, (0.0, 0))
                self._sums[name] = (total + value, steps + 1)
        if not report.is_logged:
            return

        # The loss comes first, and is in the record even if the step has none.
        values: dict[str, Any] = {"loss": None, **report.stats}
        for name in ("loss", "acc"):
            if name in report.slice_stats:
                values[f"{name}_avg_slice"] = report.slice_stats[name]
        for name, (total, steps) in self._sums.items():
            values[INTERVAL_MEAN.format(name)] = total / steps
        if report.loss_scale != 1:
            values["loss_scale"] = report.loss_scale
        values["lr"] = report.lr
        values["grad_norm"] = report.grad_norm
        values["audio_seconds_per_second"] = self._speed.global_avg
        self._write(run, "train", values)
        self._sums = {}
        self._speed = SmoothedValue()

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Append a record with one validation set's stats to metrics.jsonl."""
        self._write(run, "val", {**report.stats, "set": report.set_name, "utterances": report.utterances})

    def state_dict(self) -> dict[str, Any]:
        """Flush metrics.jsonl. Return its size, to which resuming truncates it, and the sums since the last record."""
        # Flush first, so that the file still has the recorded size after a power cut.
        files.flush(self._path)
        return {"size": self._path.stat().st_size, "sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the size of metrics.jsonl at the checkpoint, and the stats' sums since its last record."""
        self._saved_size = state["size"]
        self._sums = state.get("sums", {})  # earlier releases kept none

    def _matches_checkpoint(self) -> bool:
        """Return whether cutting metrics.jsonl to its size at the checkpoint would leave only whole records.

        The answer is False if the file is now shorter, or if an edit has moved the end of that last record.
        """
        if self._saved_size == 0:
            return True
        with self._path.open("rb") as file:
            file.seek(self._saved_size - 2)
            return file.read(2) == b"}\n"

    def _keep_records_up_to(self, step: int) -> None:
        """Rewrite metrics.jsonl with only its complete records, up to and including this step."""
        records = [record for record in read_json_objects(self._path) if record.get("step", 0) <= step]
        with files.atomic_write(self._path) as temporary:
            temporary.write_text("".join(json_line(record) + "\n" for record in records), encoding="utf-8")

    def _write(self, run: Run, kind: str, values: dict[str, Any]) -> None:
        """Append a "train" or "val" record to metrics.jsonl, with null for each value that is not finite."""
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
