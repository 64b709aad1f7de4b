"""Keeps the status in the output folder up to date."""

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
    """The trainer's own hook. A thread does the writing, so a step never waits for it, and a slow one shows life."""

    priority = 10

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._status = Status()
        self._pace = Pace()
        self._writing = threading.Lock()

    @contextmanager
    def keeping(self, outcome: Callable[[], State]) -> Iterator[None]:
        """On every rank. `outcome` says how the block has ended, if not with an error."""
        done = threading.Event()
        if distributed.is_master():
            status.forget_failure(self._folder)
            self._write()
            threading.Thread(target=self._write_until, args=(done,), daemon=True).start()

        state: State = "stopped"  # as by SystemExit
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
        self._pace.start(run)
        self._note_progress(run)

    def before_step(self, run: Run) -> None:
        self._status = self._status.updated_with(activity="training")

    def after_step(self, run: Run, report: StepReport) -> None:
        self._pace.update(run, report)
        self._note_progress(run)
        self._status = self._status.updated_with(loss=_if_finite(report.slice_stats.get("loss", math.nan)))

    def before_validation(self, run: Run) -> None:
        self._status = self._status.updated_with(activity="validating")

    def after_train(self, run: Run, result: RunResult) -> None:
        """The report, which is written next, reads it."""
        self._status = self._status.ended("stopped" if result.signal else "finished")
        self._write()

    def _note_progress(self, run: Run) -> None:
        self._status = self._status.updated_with(
            epoch=max(1, run.progress.epoch_number),
            max_epoch=run.max_epoch,
            step=run.progress.step,
            done=self._pace.done,
            seconds_left=_if_finite(self._pace.seconds_left),
        )

    def _write(self) -> None:
        with self._writing:
            status.write(self._folder, self._status)

    def _write_until(self, done: threading.Event) -> None:
        while not done.wait(_SECONDS_BETWEEN_WRITES):
            with self._writing:
                if not done.is_set():  # the folder may no longer be ours
                    status.write(self._folder, self._status)


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
