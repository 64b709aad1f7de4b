"""Writes TensorBoard curves: one rank's under FunASR's tags, the means over all ranks, and one point per epoch."""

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
from ds_train.config.field_types import DEFAULT_SET
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, StepReport, ValidationReport
from ds_train.hooks.metrics_csv import epoch_columns
from ds_train.utils import files
from ds_train.utils.log import log
from ds_train.utils.redaction import redacted

_SUFFIX = ".ds_train"  # marks the event files that this hook may truncate or delete
_MARKDOWN_SYMBOL = re.compile(r"[\\`*_\[\]|!]")


class TensorBoard(Hook):
    """Writes a run's event files under `tensorboard/`. With `every_rank`, each other rank gets a subfolder.

    It uses no background thread, so that a checkpoint can record the files' exact sizes.
    """

    def __init__(self, every_rank: bool = False) -> None:
        self.every_rank = every_rank
        self._saved_sizes: dict[str, int] = {}  # of the files, at the checkpoint that the run resumes from
        self._writer: Any = None
        self._rank = f"rank{distributed.rank()}"

    def before_train(self, run: Run) -> None:
        """Drop the TensorBoard events that came after the checkpoint, and open a new event file."""
        self._folder = run.output_dir / "tensorboard"
        if not distributed.is_master():
            self._folder /= self._rank
        if self._folder.is_dir():
            self._rewind_to_checkpoint()
        self._folder.mkdir(parents=True, exist_ok=True)

        # The number gives each start a file of its own, even two starts within one second.
        suffix = f".{len(self._saved_sizes):04d}{_SUFFIX}"
        self._writer = EventsWriter(str(self._folder / "events"), suffix)
        if run.progress.step:  # tells a TensorBoard that is already open to forget the later steps
            self._write(run.progress.step + 1, session_log=SessionLog(status=SessionLog.START))

    def after_step(self, run: Run, report: StepReport) -> None:
        """Write the step's stats, timings, learning rate and gradient norm to TensorBoard, if the step is logged."""
        if report.is_logged:
            rank_curves = self._funasr_tags(report.rank_stats | report.seconds, "train")
            rank_curves[f"{self._rank}_lr/train"] = report.lr
            self._write_scalars(run.progress.step, rank_curves, step_curves(report))

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Write one validation set's stats and example transcripts to TensorBoard."""
        label = _tag_suffix(report)
        rank_curves = self._funasr_tags(report.stats, label)
        self._write_scalars(run.progress.step, rank_curves, validation_curves(report))
        if report.examples and distributed.is_master():
            self._write(run.progress.step, summary=text(f"hypotheses/{label}", _examples_table(report)))

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Write the epoch's training and validation stats to TensorBoard, with the epoch number as the x axis."""
        curves = {}
        for tag, value in epoch_columns(report).items():
            if value is not None:
                curves[f"epoch/{tag}"] = value
        self._write_scalars(run.progress.epoch_number, {}, curves)

    def state_dict(self) -> dict[str, Any]:
        """Flush the event files and return their sizes, to which a resumed run truncates them."""
        for path in self._event_files():
            files.flush(path)
        return {path.name: path.stat().st_size for path in self._event_files()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the sizes that the event files had at the checkpoint."""
        self._saved_sizes = state

    def close(self) -> None:
        """Close the event file, if one was opened."""
        if self._writer is not None:
            self._writer.close()

    def _event_files(self) -> list[Path]:
        """Return the event files that this hook has written in its folder."""
        return sorted(self._folder.glob(f"events.*{_SUFFIX}"))

    def _rewind_to_checkpoint(self) -> None:
        """Drop the events that were written after the checkpoint, so that no step shows twice."""
        for name, size in self._saved_sizes.items():
            path = self._folder / name
            if not path.is_file() or path.stat().st_size < size:
                log.warning(f"{path} is missing or cut short, so TensorBoard's curves have a gap")
        for path in self._event_files():
            if path.name in self._saved_sizes:
                files.rewind(path, self._saved_sizes[path.name])
            else:
                path.unlink()

    def _funasr_tags(self, stats: Mapping[str, float], label: str) -> dict[str, float]:
        """Return the stats under the tags that FunASR gives one rank's curves."""
        tags = {f"stats_{self._rank}_{name}/{label}": value for name, value in stats.items()}
        if "loss" in stats:
            tags[f"{self._rank}_loss/{label}"] = stats["loss"]
        return tags

    def _write_scalars(self, step: int, rank_curves: dict[str, float], shared_curves: dict[str, float]) -> None:
        """Write a point on each curve. Only rank 0 writes `shared_curves`, which are the same on every rank."""
        curves = rank_curves
        if distributed.is_master():
            curves = rank_curves | shared_curves
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in curves.items()]
        self._write(step, summary=Summary(value=values))

    def _write(self, step: int, **content: Any) -> None:
        """Write one TensorBoard event at this step, and flush the file."""
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def step_curves(report: StepReport) -> dict[str, float]:
    """Return a step's means over all ranks, its learning rate and its gradient norm, by TensorBoard and W&B tag."""
    values = report.stats | {"lr": report.lr, "grad_norm": report.grad_norm}
    return {f"{name}/train": value for name, value in values.items()}


def validation_curves(report: ValidationReport) -> dict[str, float]:
    """Return a validation set's stats, by TensorBoard and W&B tag."""
    label = _tag_suffix(report)
    return {f"{name}/{label}": value for name, value in report.stats.items()}


def _tag_suffix(report: ValidationReport) -> str:
    """Return the suffix of a validation set's tags: "val" for the default set, or else "val_" and its name."""
    if report.set_name == DEFAULT_SET:
        return "val"
    return f"val_{report.set_name}"


def _examples_table(report: ValidationReport) -> str:
    """Format the decoded examples and their references as a Markdown table."""
    lines = ["| key | reference | hypothesis |", "|---|---|---|"]
    for example in report.examples:
        lines.append(
            f"| {_escape_cell(example.key)} | {_escape_cell(example.reference)} | {_escape_cell(example.hypothesis)} |"
        )
    return "\n".join(lines)


def _escape_cell(words: str) -> str:
    """Escape text for a cell of a Markdown table, on one line and with secrets masked."""
    valid_utf8 = redacted(words).encode(errors="backslashreplace").decode()
    on_one_line = " ".join(valid_utf8.split())
    return _MARKDOWN_SYMBOL.sub(_html_entity, html.escape(on_one_line))


def _html_entity(match: re.Match[str]) -> str:
    """Return the matched character as a numeric HTML entity."""
    return f"&#{ord(match.group())};"
