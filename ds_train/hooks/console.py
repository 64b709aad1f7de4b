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


class Console(Hook):
    priority = 10

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._first: tuple[float, float] | None = None  # the time and the epochs done, at the first step

    def before_train(self, run: Run) -> None:
        if sys.stdout.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(total=run.max_epoch, file=sys.stdout, bar_format=layout, dynamic_ncols=True, leave=False)

    def after_step(self, run: Run, report: StepReport) -> None:
        progress = run.progress
        done = progress.epoch + (progress.data_slice + progress.batches_done / report.slice_batches) / run.data_slices
        eta = self._eta(done, run.max_epoch)
        if self._bar is not None:
            running = "".join(
                f" {name} {report.slice_stats[name]:.3f}" for name in ("loss", "acc") if name in report.slice_stats
            )
            self._bar.set_description_str(f"epoch {progress.epoch_number}/{run.max_epoch}", refresh=False)
            self._bar.set_postfix_str(f"ETA {eta},{running} lr {report.lr:.1e}", refresh=False)
            self._bar.update(min(done, run.max_epoch) - self._bar.n)
        if report.is_logged:
            log.info(f"{_train_line(run, report)}, eta: {eta}", extra=FILE_ONLY if self._bar is not None else {})

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        log.info(
            f"val, set: {report.set_name}, epoch: {run.progress.epoch_number}/{run.max_epoch}, "
            f"total step: {run.progress.step}, utterances: {report.utterances}, {_stats(report.stats)}"
        )

    def after_save(self, run: Run, report: SaveReport) -> None:
        log.info(f"saved {report.weights or report.shards}" + (" (best so far)" if report.is_best else ""))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _eta(self, done: float, total: int) -> str:
        began, done_then = self._first = self._first or (time.monotonic(), done)
        return clock((time.monotonic() - began) * (total - done) / (done - done_then) if done > done_then else math.nan)


class EpochSummary(Hook):
    def before_epoch(self, run: Run) -> None:
        self._began, self._audio = time.perf_counter(), 0.0

    before_train = before_epoch

    def after_step(self, run: Run, report: StepReport) -> None:
        self._audio += report.audio_seconds

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        seconds = time.perf_counter() - self._began
        stats = "".join(f", {name} {report.train[name]:.3f}" for name in ("loss", "acc") if name in report.train)
        speed = f", {self._audio / seconds:.0f} s of audio per second" if self._audio else ""
        log.info(f"epoch {run.progress.epoch_number}/{run.max_epoch} took {clock(seconds)}{speed}; training{stats[1:]}")


def _train_line(run: Run, report: StepReport) -> str:
    progress, running = run.progress, report.slice_stats
    loss = running.get("loss", math.nan)
    accuracy = f"(acc_avg_slice: {running['acc']:.3f}), " if "acc" in running else ""
    return (
        f"train, epoch: {progress.epoch_number}/{run.max_epoch}, "
        f"data_slice: {progress.data_slice + 1}/{run.data_slices}, "
        f"step_in_slice: {progress.batches_done}/{report.slice_batches}, step_in_epoch: {progress.step_in_epoch}, "
        f"total step: {progress.step}, (loss_avg_rank: {report.stats.get('loss', math.nan):.3f}), "
        f"(loss_avg_slice: {loss:.3f}), (ppl_avg_slice: {_perplexity(loss):.3e}), {accuracy}(lr: {report.lr:.3e}), "
        f"[{_stats(report.stats)}], {{{_stats(report.seconds)}}}, {memory_use()}"
    )


def _stats(stats: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.3f}" for name, value in stats.items())


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
