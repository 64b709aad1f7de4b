"""Keeps the status file in the output folder up to date, for `ds-train status`."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_train import distributed
from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, RunResult, StepReport
from ds_train.hooks.pace import Pace
from ds_train.monitoring import status
from ds_train.monitoring.status import State, Status

_SECONDS_BETWEEN_WRITES = 1.0


class StatusKeeper(Hook):
    """The hook that updates the status file. Every trainer has one.

    A thread writes the file every second, so that no step waits for it, and a run with slow steps still shows as alive.
    """

    priority = 10

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._status = Status()
        self._pace = Pace()
        self._writing = threading.Lock()

    @contextmanager
    def tracking(self, outcome: Callable[[], State]) -> Iterator[None]:
        """Write the status file every second during the block, and the final state after it.

        `outcome` gives the final state if there was no error. Every rank must enter the block, so that any rank can
        record its error.
        """
        done = threading.Event()
        if distributed.is_master():
            status.forget_failure(self._folder)
            self._write()
            threading.Thread(target=self._write_until, args=(done,), daemon=True).start()

        state: State = "stopped"  # stays so after SystemExit or KeyboardInterrupt
        try:
            yield
            state = outcome()
        except Exception as error:
            state = "failed"
            status.note_failure(self._folder, status.describe(error))
            raise
        finally:
            self._status = self._status.ended(state)
            if distributed.is_master():
                with self._writing:
                    done.set()
                    status.write(self._folder, self._status)

    def before_train(self, run: Run) -> None:
        """Put the position at which the run starts or resumes into the status."""
        self._pace.start(run)
        self._note_progress(run)

    def before_step(self, run: Run) -> None:
        """Set the status's activity to "training"."""
        self._status = self._status.updated_with(activity="training")

    def after_step(self, run: Run, report: StepReport) -> None:
        """Update the status with the run's progress, the time left and the running mean of the loss."""
        self._pace.update(run, report)
        self._note_progress(run)
        self._status = self._status.updated_with(loss=_finite_or_none(report.slice_stats.get("loss", math.nan)))

    def before_validation(self, run: Run) -> None:
        """Set the status's activity to "validating"."""
        self._status = self._status.updated_with(activity="validating")

    def after_train(self, run: Run, result: RunResult) -> None:
        """Write "finished" or "stopped" to the status file now, because the report hook runs next and reads it."""
        self._status = self._status.ended("stopped" if result.signal else "finished")
        self._write()

    def _note_progress(self, run: Run) -> None:
        """Copy the epoch, the step, the fraction done and the time left into the status."""
        self._status = self._status.updated_with(
            epoch=max(1, run.progress.epoch_number),
            max_epoch=run.max_epoch,
            step=run.progress.step,
            done=self._pace.done,
            seconds_left=_finite_or_none(self._pace.seconds_left),
        )

    def _write(self) -> None:
        """Write the current status to its file."""
        with self._writing:
            status.write(self._folder, self._status)

    def _write_until(self, done: threading.Event) -> None:
        """Write the status every second until `done` is set."""
        while not done.wait(_SECONDS_BETWEEN_WRITES):
            with self._writing:
                if not done.is_set():  # after that, another run may own the folder
                    status.write(self._folder, self._status)


def _finite_or_none(value: float) -> float | None:
    """Return the value, or None if it is NaN or infinite."""
    return value if math.isfinite(value) else None
