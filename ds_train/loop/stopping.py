"""Notices a request to stop: a signal, or the death of the launcher."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType

import psutil

from ds_train.data.workers import STOP_SIGNALS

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
_ECHO_SECONDS = 0.5
_POLL_SECONDS = 0.5
_SIGNALS_PER_READ = 64
_STOP_LISTENING = b"\0"  # no signal has the number 0


@cache
def launchers() -> list[psutil.Process]:
    """The ancestors that are launchers. Call it early: one that has died is no longer an ancestor."""
    found = []
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            first_words = ancestor.cmdline()[:_PROGRAM_WORDS]
            if any(Path(word).name in _LAUNCHERS for word in first_words):
                found.append(ancestor)
    return found


class StopRequest:
    """Whether this rank has been asked to stop. The trainer reads the two flags at each step.

    A second Ctrl-C ends the process at once. A thread listens for it, because Python's handlers do not run while the
    main thread waits in a collective.
    """

    def __init__(self) -> None:
        self.interrupted = False  # by Ctrl-C
        self.terminated = False  # by another signal, or by the death of a launcher
        self._first_interrupt_time: float | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the stop signals inside the block, and put the earlier handlers back after it."""
        # Python lets only the main thread set handlers.
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        earlier_handlers = {}
        for number in _signals_to_handle():
            earlier_handlers[number] = signal.signal(number, self._on_signal)
        # Python writes a signal's number to this pipe as it arrives, whatever the main thread is doing.
        earlier_wakeup = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        listener = threading.Thread(target=self._listen, args=(read_end,), daemon=True)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier_wakeup)
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)
            os.write(write_end, _STOP_LISTENING)
            listener.join()
            os.close(write_end)
            os.close(read_end)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self.interrupted = True
        else:
            self.terminated = True

    def _listen(self, pipe: int) -> None:
        while True:
            numbers = _read_signal_numbers(pipe)
            if _STOP_LISTENING in numbers:
                return
            if signal.SIGINT in numbers:
                self._exit_on_second_interrupt()
            if not all(_is_alive(launcher) for launcher in launchers()):
                self.terminated = True

    def _exit_on_second_interrupt(self) -> None:
        if self._first_interrupt_time is None:
            self._first_interrupt_time = time.monotonic()
        if time.monotonic() - self._first_interrupt_time > _ECHO_SECONDS:
            os._exit(128 + signal.SIGINT)  # the status by which a shell reports that signal


def _signals_to_handle() -> list[int]:
    numbers: list[int] = []
    for number in STOP_SIGNALS:
        # nohup ignores SIGHUP, and means it.
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
        numbers.append(number)
    return numbers


def _read_signal_numbers(pipe: int) -> bytes:
    """A byte for each signal that has arrived. It waits only briefly, so that the launchers are checked too."""
    readable, _, _ = select.select([pipe], [], [], _POLL_SECONDS)
    if not readable:
        return b""
    return os.read(pipe, _SIGNALS_PER_READ)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
