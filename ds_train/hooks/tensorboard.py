"""TensorBoard curves: FunASR's tags, rank-averaged ones, and one point an epoch."""

import html
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import Summary, text

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.config.settings import DEFAULT_SET
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, StepReport, ValidationReport
from ds_train.hooks.metrics_files import epoch_columns

_SUFFIX = ".ds_train"


class TensorBoard(Hook):
    """Writes without a background thread, so that a checkpoint can record how far the files had got."""

    def __init__(self, every_rank: bool = False) -> None:
        self.every_rank = every_rank
        self._sizes: dict[str, int] = {}
        self._writer: Any = None
        self._rank = f"rank{distributed.rank()}"

    def before_train(self, run: Run) -> None:
        self._folder = run.output_dir / "tensorboard" / ("" if distributed.is_master() else self._rank)
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._files():
            if path.name in self._sizes:
                files.rewind(path, self._sizes[path.name])
            else:
                path.unlink()
        self._writer = EventsWriter(str(self._folder / "events"), f".{len(self._sizes):04d}{_SUFFIX}")
        if run.progress.step:  # tells a TensorBoard that is already open to forget the later steps
            self._write(run.progress.step + 1, session_log=SessionLog(status=SessionLog.START))

    def after_step(self, run: Run, report: StepReport) -> None:
        if report.is_logged:
            mine = self._funasr_tags(report.rank_stats | report.seconds, "train") | {
                f"{self._rank}_lr/train": report.lr
            }
            self._scalars(run.progress.step, mine, step_curves(report))

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        label = _label(report)
        self._scalars(run.progress.step, self._funasr_tags(report.stats, label), validation_curves(report))
        if report.examples and distributed.is_master():
            rows = [
                f"| {_cell(row.key)} | {_cell(row.reference)} | {_cell(row.hypothesis)} |" for row in report.examples
            ]
            table = "\n".join(["| key | reference | hypothesis |", "|---|---|---|", *rows])
            self._write(run.progress.step, summary=text(f"hypotheses/{label}", table))

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        curves = {f"epoch/{tag}": value for tag, value in epoch_columns(report).items() if value is not None}
        self._scalars(run.progress.epoch_number, {}, curves)

    def state_dict(self) -> dict[str, Any]:
        for path in self._files():
            files.flush(path)
        return {path.name: path.stat().st_size for path in self._files()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sizes = state

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"events.*{_SUFFIX}"))

    def _funasr_tags(self, stats: Mapping[str, float], label: str) -> dict[str, float]:
        tags = {f"stats_{self._rank}_{name}/{label}": value for name, value in stats.items()}
        return tags | ({f"{self._rank}_loss/{label}": stats["loss"]} if "loss" in stats else {})

    def _scalars(self, step: int, mine: dict[str, float], shared: dict[str, float]) -> None:
        values = mine | shared if distributed.is_master() else mine
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]))

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def step_curves(report: StepReport) -> dict[str, float]:
    values = report.stats | {"lr": report.lr, "grad_norm": report.grad_norm}
    return {f"{name}/train": value for name, value in values.items()}


def validation_curves(report: ValidationReport) -> dict[str, float]:
    return {f"{name}/{_label(report)}": value for name, value in report.stats.items()}


def _label(report: ValidationReport) -> str:
    return "val" if report.set_name == DEFAULT_SET else f"val_{report.set_name}"


def _cell(words: str) -> str:
    """TensorBoard renders Markdown, and a transcript must stay text."""
    plain = " ".join(words.encode(errors="backslashreplace").decode().split())
    return re.sub(r"[\\`*_\[\]|!]", lambda match: f"&#{ord(match.group())};", html.escape(plain))
