"""Estimates how much of a run is done, and how long the rest will take."""

import math
import time

from ds_train.hooks.events import Run, StepReport


class Pace:
    """Tracks the fraction done and the time left, for the progress bar and `ds-train status`.

    A resumed run's speed is measured from the first step after resuming.
    """

    def __init__(self) -> None:
        self.done = 0.0  # the share of the whole run
        self.seconds_left = math.nan  # until a second step has shown the speed
        self._first_step_time: float | None = None
        self._first_step_done = 0.0

    def start(self, run: Run) -> None:
        """Set the fraction done from the position at which the run starts or resumes."""
        self.done = _share_done(run, slices_done=run.progress.data_slice)

    def update(self, run: Run, report: StepReport) -> None:
        """Update the fraction done and the estimate of the time left, after a step."""
        progress = run.progress
        self.done = _share_done(run, progress.data_slice + progress.batches_done / report.slice_batches)
        if self._first_step_time is None:
            self._first_step_time = time.monotonic()
            self._first_step_done = self.done
        if self.done > self._first_step_done:
            elapsed = time.monotonic() - self._first_step_time
            self.seconds_left = elapsed * (1 - self.done) / (self.done - self._first_step_done)


def _share_done(run: Run, slices_done: float) -> float:
    """Return the fraction of the run that is done: the larger of the shares of `max_epoch` and of `max_steps`."""
    share = (run.progress.epoch + slices_done / run.data_slices) / max(1, run.max_epoch)
    if run.max_steps:
        share = max(share, run.progress.step / run.max_steps)
    return min(share, 1.0)
