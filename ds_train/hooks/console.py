"""What people watch: a bar on a terminal, and FunASR's log lines elsewhere."""

import math
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, SaveReport, StepReport, ValidationReport
from ds_train.log import FILE_ONLY, log
from ds_train.metrics.memory import memory_use
from ds_train.metrics.meters import clock

_HEADLINE_STATS = ("loss", "acc")
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


class Console(Hook):
    """Shows the progress of every run: steps, validations and saves."""

    priority = 10

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        # A resumed run starts part of the way in, so its speed is measured from its own first step.
        self._first_step_time: float | None = None
        self._first_step_epochs = 0.0

    def before_train(self, run: Run) -> None:
        if sys.stdout.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(total=run.max_epoch, file=sys.stdout, bar_format=layout, dynamic_ncols=True, leave=False)

    def after_step(self, run: Run, report: StepReport) -> None:
        progress = run.progress
        slices_done = progress.data_slice + progress.batches_done / report.slice_batches
        epochs_done = progress.epoch + slices_done / run.data_slices
        if run.max_steps:  # the last epoch may be cut short, so it is stretched to end with the run
            epochs_done = max(epochs_done, run.max_epoch * progress.step / run.max_steps)
        eta = clock(self._seconds_left(epochs_done, run.max_epoch))

        if self._bar is not None:
            running_means = " ".join([*_headlines(report.slice_stats), f"lr {report.lr:.1e}"])
            self._bar.set_description_str(f"epoch {progress.epoch_number}/{run.max_epoch}", refresh=False)
            self._bar.set_postfix_str(f"ETA {eta}, {running_means}", refresh=False)
            self._bar.update(min(epochs_done, run.max_epoch) - self._bar.n)

        if report.is_logged:
            line = f"{_train_line(run, report)}, eta: {eta}"
            if self._bar is None:
                log.info(line)
            else:
                log.info(line, extra=FILE_ONLY)

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        log.info(
            f"val, set: {report.set_name}, epoch: {run.progress.epoch_number}/{run.max_epoch}, "
            f"total step: {run.progress.step}, utterances: {report.utterances}, {_stats(report.stats)}"
        )

    def after_save(self, run: Run, report: SaveReport) -> None:
        line = f"saved {report.weights or report.shards}"
        if report.is_best:
            line += " (best so far)"
        log.info(line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _seconds_left(self, epochs_done: float, max_epoch: int) -> float:
        """At the mean speed since the first step. NaN at that step, when no speed is known."""
        if self._first_step_time is None:
            self._first_step_time = time.monotonic()
            self._first_step_epochs = epochs_done
        if epochs_done <= self._first_step_epochs:
            return math.nan
        elapsed = time.monotonic() - self._first_step_time
        return elapsed * (max_epoch - epochs_done) / (epochs_done - self._first_step_epochs)


class EpochSummary(Hook):
    """Logs one line after each epoch: how long it took, its speed, and its training loss and accuracy."""

    def before_train(self, run: Run) -> None:
        self._start_counting()

    def before_epoch(self, run: Run) -> None:
        self._start_counting()

    def after_step(self, run: Run, report: StepReport) -> None:
        self._audio_seconds += report.audio_seconds

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        seconds = time.perf_counter() - self._began
        line = f"epoch {run.progress.epoch_number}/{run.max_epoch} took {clock(seconds)}"
        if self._audio_seconds:
            line += f", {self._audio_seconds / seconds:.0f} s of audio per second"
        line += "; training"
        headlines = _headlines(report.train)
        if headlines:
            line += " " + ", ".join(headlines)
        log.info(line)

    def _start_counting(self) -> None:
        self._began = time.perf_counter()
        self._audio_seconds = 0.0


def _train_line(run: Run, report: StepReport) -> str:
    """A step's log line, with FunASR's names for the fields."""
    progress = run.progress
    step_loss = report.stats.get("loss", math.nan)
    slice_loss = report.slice_stats.get("loss", math.nan)
    fields = [
        "train",
        f"epoch: {progress.epoch_number}/{run.max_epoch}",
        f"data_slice: {progress.data_slice + 1}/{run.data_slices}",
        f"step_in_slice: {progress.batches_done}/{report.slice_batches}",
        f"step_in_epoch: {progress.step_in_epoch}",
        f"total step: {progress.step}",
        f"(loss_avg_rank: {step_loss:.3f})",
        f"(loss_avg_slice: {slice_loss:.3f})",
        f"(ppl_avg_slice: {_perplexity(slice_loss):.3e})",
    ]
    if "acc" in report.slice_stats:
        fields.append(f"(acc_avg_slice: {report.slice_stats['acc']:.3f})")
    fields += [
        f"(lr: {report.lr:.3e})",
        "[" + _stats(report.stats) + "]",
        "{" + _stats(report.seconds) + "}",
        str(memory_use()),
    ]
    return ", ".join(fields)


def _headlines(stats: Mapping[str, float]) -> list[str]:
    """The loss and the accuracy as text, each if the model reports it."""
    return [f"{name} {stats[name]:.3f}" for name in _HEADLINE_STATS if name in stats]


def _stats(stats: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.3f}" for name, value in stats.items())


def _perplexity(loss: float) -> float:
    if loss > _LARGEST_EXPONENT:
        return math.inf
    return math.exp(loss)
