"""Shows a run's progress: a progress bar on a terminal, and FunASR's log lines elsewhere."""

import math
import time
from collections.abc import Mapping

from tqdm import tqdm

from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
from ds_train.hooks.pace import Pace
from ds_train.metrics.memory import memory_use
from ds_train.metrics.meters import SmoothedValue
from ds_train.metrics.stats import ACCURACY, LOSS, SHOWN_STATS, metric
from ds_train.utils import terminal
from ds_train.utils.log import log, on_terminal
from ds_train.utils.terminal import clock

_LARGEST_EXPONENT = 700  # math.exp overflows a little above this
_BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {unit}"  # tqdm would put a comma before a postfix


class Console(Hook):
    """Shows the progress of every run: steps, validations and saves."""

    priority = 10

    def __init__(self) -> None:
        self._bar: tqdm = tqdm(disable=True)
        self._pace = Pace()
        self._step_seconds = SmoothedValue()
        self._audio_seconds = SmoothedValue()

    def before_train(self, run: Run) -> None:
        """Set up the progress bar for the run."""
        self._pace.start(run)
        work = "starting" if self._pace.done < 1 else "finishing"  # only the average or a blend may be left
        self._bar = terminal.bar(
            desc=work, unit="", total=1, initial=self._pace.done, miniters=0, bar_format=_BAR_LAYOUT
        )

    def after_step(self, run: Run, report: StepReport) -> None:
        """Update the progress bar, and log a line of training stats when one is due."""
        self._pace.update(run, report)
        self._step_seconds.update(report.seconds["total_time"])
        self._audio_seconds.update(report.audio_seconds)
        eta = clock(self._pace.seconds_left)

        if not self._bar.disable:
            loss = report.slice_stats.get("loss", math.nan)
            self._bar.set_description_str(f"epoch {run.progress.epoch_number}/{run.max_epoch}", refresh=False)
            self._bar.unit = f"loss {loss:.3f}, {self._format_speed()}, ETA {eta}"
            self._bar.update(self._pace.done - self._bar.n)
        if report.is_logged:
            log.info(f"{_train_line(run, report)}, eta: {eta}", extra=on_terminal(""))

    def before_validation(self, run: Run) -> None:
        """Set the progress bar's label to "validating"."""
        if not self._bar.disable:
            self._bar.set_description_str("validating")

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Log the scores of one validation set."""
        line = (
            f"val, set: {report.set_name}, epoch: {run.progress.epoch_number}/{run.max_epoch}, "
            f"total step: {run.progress.step}, utterances: {report.utterances}, {_format_stats(report.stats)}"
        )
        metrics = [metric(stat) for stat in SHOWN_STATS if stat in report.stats]
        shown = [f"{each.label} {each.with_unit(report.stats[each.name])}" for each in metrics]
        short_line = f"val, set: {report.set_name}, step {run.progress.step}: {', '.join(shown)}"
        log.info(line, extra=on_terminal(short_line))

    def after_save(self, run: Run, report: SaveReport) -> None:
        """Log which checkpoint was saved."""
        path = report.weights or report.shards
        remark = " (best so far)" if report.is_best else ""
        log.info(f"saved {path}{remark}", extra=on_terminal(f"saved {path.name}{remark}"))

    def after_train(self, run: Run, result: RunResult) -> None:
        """Close the progress bar."""
        self._bar.close()

    def close(self) -> None:
        """Close the progress bar."""
        self._bar.close()

    def _format_speed(self) -> str:
        """Format the speed of the last few steps: as a multiple of real time, or in steps per second without audio."""
        if self._audio_seconds.avg:
            return f"{self._audio_seconds.avg / self._step_seconds.avg:,.1f}x real time"
        return f"{1 / self._step_seconds.avg:.2f} steps/s"


class EpochSummary(Hook):
    """Logs one line after each epoch: how long it took, its speed, and its training loss and accuracy."""

    def before_train(self, run: Run) -> None:
        """Start timing, since a run that resumes in the middle of an epoch gets no `before_epoch`."""
        self._reset_counters()

    def before_epoch(self, run: Run) -> None:
        """Restart the epoch's timer and its count of audio seconds."""
        self._reset_counters()

    def after_step(self, run: Run, report: StepReport) -> None:
        """Add the step's seconds of audio to the epoch's count."""
        self._audio_seconds += report.audio_seconds

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Log how long the epoch took, its speed, and its training loss and accuracy."""
        seconds = time.perf_counter() - self._began
        line = f"epoch {run.progress.epoch_number}/{run.max_epoch} took {clock(seconds)}"
        if self._audio_seconds:
            line += f", {self._audio_seconds / seconds:.0f} s of audio per second"
        if scores := _format_loss_and_accuracy(report.train):
            line += "; training " + ", ".join(scores)
        log.info(line, extra=on_terminal(line.replace(" s of audio per second", "x real time")))

    def _reset_counters(self) -> None:
        """Restart the epoch's timer and its count of audio seconds."""
        self._began = time.perf_counter()
        self._audio_seconds = 0.0


def _train_line(run: Run, report: StepReport) -> str:
    """Format a step's log line, with FunASR's names for the fields."""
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
        "[" + _format_stats(report.stats) + "]",
        "{" + _format_stats(report.seconds) + "}",
        str(memory_use()),
    ]
    return ", ".join(fields)


def _format_loss_and_accuracy(stats: Mapping[str, float]) -> list[str]:
    """Return a list of texts such as "loss 0.123", for those of the loss and the accuracy that are reported."""
    return [f"{each.label} {stats[each.name]:.3f}" for each in (LOSS, ACCURACY) if each.name in stats]


def _format_stats(stats: Mapping[str, float]) -> str:
    """Format the stats as "name: value" pairs, separated by commas."""
    return ", ".join(f"{name}: {value:.3f}" for name, value in stats.items())


def _perplexity(loss: float) -> float:
    """Return exp(loss), or infinity if that would overflow."""
    if loss > _LARGEST_EXPONENT:
        return math.inf
    return math.exp(loss)
