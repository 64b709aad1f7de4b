"""Detects a request to stop: a signal, the death of the launcher, or the time limit."""

import math
import os
import signal
import time
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import psutil

from ds_train import distributed
from ds_train.utils import signals

_LAUNCHERS = {
    # DeepSpeed
    "deepspeed",
    "ds",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    # PyTorch
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    # Open MPI
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prted",
}
# A launcher's name is among the first words of its command line, as in `python -u -m deepspeed.launcher.launch`.
_PROGRAM_WORDS = 4
# One Ctrl-C can arrive twice: from the terminal, and again from a launcher.
_DUPLICATE_INTERRUPT_SECONDS = 0.5


@cache
def launchers() -> list[psutil.Process]:
    """Return this process's ancestors that are launchers, such as torchrun.

    The result is cached. Call it early, because a launcher that has died is no longer an ancestor.
    """
    found = []
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            first_words = ancestor.cmdline()[:_PROGRAM_WORDS]
            if any(Path(word).name in _LAUNCHERS for word in first_words):
                found.append(ancestor)
    return found


def stop_signal(interrupted: bool, terminated: bool, out_of_time: bool) -> int | None:
    """Return SIGINT if interrupted, else SIGTERM if terminated, else SIGALRM if out of time, or else None."""
    if interrupted:
        return signal.SIGINT
    if terminated:
        return signal.SIGTERM
    if out_of_time:
        return signals.OUT_OF_TIME
    return None


class Stopped(Exception):
    """Raised on every rank at once, to interrupt validation or averaging. The trainer catches it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


class StopRequest:
    """Records whether this rank has been asked to stop.

    A training step shares these flags in its all-reduce, and other work calls `check`. A second Ctrl-C ends the process
    at once.
    """

    def __init__(self) -> None:
        self.interrupted = False  # by Ctrl-C
        self.terminated = False  # by another signal, or by the death of a launcher
        self.deadline = math.inf  # on the monotonic clock
        self._first_interrupt_time: float | None = None

    @property
    def out_of_time(self) -> bool:
        """Whether the deadline from `max_hours` has passed."""
        return time.monotonic() >= self.deadline

    def listening(self) -> AbstractContextManager[None]:
        """Return a context in which a stop signal only sets a flag, and does not end the process."""
        return signals.listening(self._on_signal, self._watch)

    def agreed_signal(self) -> int | None:
        """Return the signal number for a stop request or time limit on any rank, or None. All ranks must call it."""
        by_rank = distributed.all_gather_object((self.interrupted, self.terminated, self.out_of_time))
        return stop_signal(*map(any, zip(*by_rank, strict=True)))

    def check(self) -> None:
        """Raise `Stopped` if any rank has been asked to stop. All ranks must call it."""
        number = self.agreed_signal()
        if number:
            raise Stopped(number)

    def _on_signal(self, number: int) -> None:
        """Set the flag for a stop signal."""
        if number == signal.SIGINT:
            self.interrupted = True
        else:
            self.terminated = True

    def _watch(self, numbers: bytes) -> None:
        """Exit on a second Ctrl-C, and set `terminated` if a launcher has died.

        A background thread calls this regularly, with the numbers of the signals that have just arrived.
        """
        if signal.SIGINT in numbers:
            self._exit_on_second_interrupt()
        if not all(_is_alive(launcher) for launcher in launchers()):
            self.terminated = True

    def _exit_on_second_interrupt(self) -> None:
        """Exit the process at once if this Ctrl-C is a second one, and not a duplicate of the first."""
        if self._first_interrupt_time is None:
            self._first_interrupt_time = time.monotonic()
        if time.monotonic() - self._first_interrupt_time > _DUPLICATE_INTERRUPT_SECONDS:
            os._exit(signals.exit_code(signal.SIGINT))


def _is_alive(process: psutil.Process) -> bool:
    """Return whether the process is still running, and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
