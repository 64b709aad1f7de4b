"""Hooks that report a run's use of time and memory, and suggest how to make it faster."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from ds_train.config.settings import Settings
from ds_train.hooks.base import Hook
from ds_train.hooks.events import EpochReport, Run, RunResult, SaveReport, StepReport, ValidationReport
from ds_train.metrics.memory import memory_use
from ds_train.metrics.meters import MetricLogger
from ds_train.utils.log import FILE_ONLY, log

_STEPS_BEFORE_DATA_WARNING = 30
_MAX_DATA_WAIT = 0.1  # as a share of the time
_MAX_PAUSES = 0.2  # the share of the time for validation, and for saves
_PHASES = {
    "forward_time": "forward",
    "backward_time": "backward",
    "optim_time": "optimizer and waiting for devices",
    "data_load": "waiting for data",
    "validation": "validation",
    "save_pause": "saves",
}


class Timing(Hook):
    """Logs the seconds spent in each phase to train.log after each epoch: the last, the mean and the sum.

    It warns once if training waits too long for data. At the end, it logs each phase's share of the time.
    """

    def __init__(self, settings: Settings, speed_up: str) -> None:
        """`speed_up` is the switch in `train_conf` that is most likely to speed this run up, or ""."""
        self.phases = MetricLogger()
        self._settings = settings
        self._speed_up = speed_up
        self._is_past_first_step = False
        self._validation_began = time.perf_counter()

    def after_step(self, run: Run, report: StepReport) -> None:
        """Record the seconds of each phase, except in the first step. Early in the run, warn once if data is slow."""
        if self._is_past_first_step:  # the first step waits for the workers to start
            self.phases.update(**report.seconds)
            if self.phases.meters["total_time"].count == _STEPS_BEFORE_DATA_WARNING:
                self._warn_if_data_is_slow()
        self._is_past_first_step = True

    def before_validation(self, run: Run) -> None:
        """Start timing the validation."""
        self._validation_began = time.perf_counter()

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Record how long this validation set took."""
        self.phases.update(validation=time.perf_counter() - self._validation_began)
        # This event comes once for each set, and the next set starts now.
        self._validation_began = time.perf_counter()

    def after_save(self, run: Run, report: SaveReport) -> None:
        """Record how long the save paused training."""
        self.phases.update(save_pause=report.pause_seconds)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Write each phase's last, mean and total seconds so far to train.log."""
        for name, meter in self.phases.meters.items():
            log.info(
                f"time, {name}: last {meter.value:.3f} s, mean {meter.global_avg:.3f} s, sum {meter.total:.1f} s",
                extra=FILE_ONLY,
            )

    def after_train(self, run: Run, result: RunResult) -> None:
        """Log each phase's share of the time and a tip for speed, unless the run was stopped or timed no step."""
        seconds = {name: meter.total for name, meter in self.phases.meters.items()}
        if "total_time" in seconds and not result.signal:
            log.info(_time_summary(seconds, self._settings, self._speed_up))

    def _warn_if_data_is_slow(self) -> None:
        """Warn if more than `_MAX_DATA_WAIT` of the steps' time has gone to waiting for data."""
        meters = self.phases.meters
        share = meters["data_load"].total / meters["total_time"].total
        if share > _MAX_DATA_WAIT:
            log.warning(f"{share:.0%} of the time goes to waiting for data. {_advice_for_slow_data(self._settings)}")


def _time_summary(seconds: Mapping[str, float], settings: Settings, speed_up: str) -> str:
    """Return a line with each phase's percentage of the time, followed by one suggestion."""
    total = sum(seconds.get(phase, 0.0) for phase in _PHASES)
    shares = {phase: seconds.get(phase, 0.0) / total for phase in _PHASES}
    parts = ", ".join(f"{shares[phase]:.0%} {words}" for phase, words in _PHASES.items())
    return f"time: {parts}. {_speed_advice(shares, settings, speed_up)}"


def _advice_for_slow_data(settings: Settings) -> str:
    """Return the suggestion for a run that waits too long for its data."""
    return (
        f"Raise dataset_conf.num_workers (now {settings.dataset_conf.num_workers}) if cores are free, "
        "or make the data quicker to load. Audio is quickest on a local disk, as WAV at the model's sample rate."
    )


def _speed_advice(shares: Mapping[str, float], settings: Settings, speed_up: str) -> str:
    """Return the one suggestion that is most likely to speed up a run with these shares of time by phase."""
    if shares["data_load"] > _MAX_DATA_WAIT:
        return _advice_for_slow_data(settings)
    if shares["validation"] > _MAX_PAUSES:
        return "In a long run, a smaller validation set saves time: it is scored at each save and after each epoch."
    if shares["save_pause"] > _MAX_PAUSES:
        return "Put output_dir on a faster disk."
    if speed_up:
        return f"For faster steps, try train_conf.{speed_up}=true."
    return "For more audio per second, try a larger dataset_conf.batch_size."


class Memory(Hook):
    """Writes rank 0's memory use to train.log: before training, and after each validation and epoch."""

    def before_train(self, run: Run) -> None:
        """Write the memory use before training to train.log."""
        log.info(f"before training, {memory_use()}", extra=FILE_ONLY)

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Write the memory use after a validation set to train.log."""
        log.info(f"after validation, {memory_use()}", extra=FILE_ONLY)

    def after_epoch(self, run: Run, report: EpochReport) -> None:
        """Write the memory use after the epoch to train.log."""
        log.info(f"after epoch {run.progress.epoch_number}, {memory_use()}", extra=FILE_ONLY)


class Profile(Hook):
    """Writes a torch.profiler trace of three steps, after two to warm up, if `train_conf.profile` is set."""

    def __init__(self) -> None:
        self._profiler: Any = None

    def before_train(self, run: Run) -> None:
        """Start torch.profiler, which writes profile/trace.json once it has traced its steps."""
        trace = run.output_dir / "profile" / "trace.json"

        def write_trace(profiler: Any) -> None:
            trace.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(trace))
            log.info(f"wrote {trace}; open it in Perfetto or chrome://tracing")

        schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        self._profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write_trace, record_shapes=True)
        self._profiler.start()

    def after_step(self, run: Run, report: StepReport) -> None:
        """Advance the profiler's schedule by one step."""
        self._profiler.step()

    def close(self) -> None:
        """Stop the profiler, if it was started."""
        if self._profiler is not None:
            self._profiler.stop()
