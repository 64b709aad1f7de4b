"""How far a run has come, and how long the rest will take."""

import math
import time

from ds_train.hooks.events import Run, StepReport


class Pace:
    """For the progress bar and for `ds-train status`. A resumed run's speed is measured from its own first step."""

    def __init__(self) -> None:
        self.done = 0.0  # the share of the whole run
        self.seconds_left = math.nan  # until a second step has shown the speed
        self._first_step_time: float | None = None
        self._first_step_done = 0.0

    def start(self, run: Run) -> None:
        self.done = _share_done(run, slices_done=run.progress.data_slice)

    def update(self, run: Run, report: StepReport) -> None:
        progress = run.progress
        self.done = _share_done(run, progress.data_slice + progress.batches_done / report.slice_batches)
        if self._first_step_time is None:
            self._first_step_time = time.monotonic()
            self._first_step_done = self.done
        if self.done > self._first_step_done:
            elapsed = time.monotonic() - self._first_step_time
            self.seconds_left = elapsed * (1 - self.done) / (self.done - self._first_step_done)


def _share_done(run: Run, slices_done: float) -> float:
    """By whichever of the two limits is nearer."""
    share = (run.progress.epoch + slices_done / run.data_slices) / max(1, run.max_epoch)
    if run.max_steps:
        share = max(share, run.progress.step / run.max_steps)
    return min(share, 1.0)
