"""Where time and memory go."""

import time
from typing import Any

import torch

from ds_train.config.settings import Settings
from ds_train.hooks import time_advice
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
from ds_train.metrics.memory import memory_use
from ds_train.metrics.meters import MetricLogger
from ds_train.utils.log import FILE_ONLY, log

_STEPS_TO_JUDGE = 30


class Timing(Hook):
    """Writes the seconds of each phase to train.log after each epoch: the last, the mean and the sum.

    It warns, once, if training waits too long for data, and at the end says where the time went.
    """

    def __init__(self, settings: Settings, *, could_compile: bool) -> None:
        self.phases = MetricLogger()
        self._settings = settings
        self._could_compile = could_compile
        self._is_past_first_step = False
        self._validation_began = time.perf_counter()

    def after_step(self, run: Run, report: StepReport) -> None:
        if self._is_past_first_step:  # the first step waits for the workers to start
            self.phases.update(**report.seconds)
            if self.phases.meters["total_time"].count == _STEPS_TO_JUDGE:
                self._warn_if_data_is_slow()
        self._is_past_first_step = True

    def before_validation(self, run: Run) -> None:
        self._validation_began = time.perf_counter()

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        self.phases.update(validation=time.perf_counter() - self._validation_began)
        # This event comes once for each set, and the next set starts now.
        self._validation_began = time.perf_counter()

    def after_save(self, run: Run, report: SaveReport) -> None:
        self.phases.update(save_pause=report.pause_seconds)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        for name, meter in self.phases.meters.items():
            log.info(
                f"time, {name}: last {meter.value:.3f} s, mean {meter.global_avg:.3f} s, sum {meter.total:.1f} s",
                extra=FILE_ONLY,
            )

    def after_train(self, run: Run, result: RunResult) -> None:
        seconds = {name: meter.total for name, meter in self.phases.meters.items()}
        if "total_time" in seconds and not result.signal:
            log.info(time_advice.where_time_went(seconds, self._settings, could_compile=self._could_compile))

    def _warn_if_data_is_slow(self) -> None:
        meters = self.phases.meters
        share = meters["data_load"].total / meters["total_time"].total
        if share > time_advice.TOLERATED_WAIT:
            log.warning(
                f"{share:.0%} of the time goes to waiting for data. {time_advice.for_slow_data(self._settings)}"
            )


class Memory(Hook):
    """Writes rank 0's memory use to train.log: before training, and after each validation and epoch."""

    def before_train(self, run: Run) -> None:
        log.info(f"before training, {memory_use()}", extra=FILE_ONLY)

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        log.info(f"after validation, {memory_use()}", extra=FILE_ONLY)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        log.info(f"after epoch {run.progress.epoch_number}, {memory_use()}", extra=FILE_ONLY)


class Profile(Hook):
    """For `train_conf.profile`: writes a torch.profiler trace of three steps, after two to warm up."""

    def __init__(self) -> None:
        self._profiler: Any = None

    def before_train(self, run: Run) -> None:
        trace = run.output_dir / "profile" / "trace.json"

        def write_trace(profiler: Any) -> None:
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
            log.info(f"wrote {trace}; open it in Perfetto or chrome://tracing")

        schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        self._profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write_trace, record_shapes=True)
        self._profiler.start()

    def after_step(self, run: Run, report: StepReport) -> None:
        self._profiler.step()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
