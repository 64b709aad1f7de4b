"""Clocks that stand in for the watchdog's `time` module, so that its tests do not wait on real time."""

import threading
import time

from ds_train.loop import watchdog
from tests.support.processes import wait_until


def with_clock(clock, function, *args, **kwargs):
    """Call a function in a test's process, where the watchdog then reads this clock."""
    watchdog.time = clock
    return function(*args, **kwargs)


class ManualClock:
    """Moves only when a test moves it. It is kept in a file, so that all processes see the same time."""

    # The watchdog looks at the clock 20 times in each timeout, on real time. So a short timeout makes a quick test.
    TIMEOUT = 0.4
    TICKS_PER_TIMEOUT = 8
    sleep = staticmethod(time.sleep)

    def __init__(self, path):
        self.path, self.looks = path, 0
        path.touch()

    def monotonic(self):
        self.looks += threading.current_thread() is not threading.main_thread()
        return self.path.stat().st_size * self.TIMEOUT / self.TICKS_PER_TIMEOUT

    def advance(self, ticks):
        with self.path.open("a") as file:
            file.write("." * ticks)

    def spend(self, ticks):
        """Advance, and wait until this process's watchdog has judged the new time."""
        self.advance(ticks)
        looks = self.looks
        wait_until(lambda: self.looks >= looks + 2)


class SleeplessClock:
    """Follows real time, but jumps ahead instead of sleeping. It skips the wait for a dead rank's note."""

    skipped = 0.0

    def monotonic(self):
        return time.monotonic() + self.skipped

    def sleep(self, seconds):
        self.skipped += seconds
