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

import psutil

from ds_train.data.feed import STOP_SIGNALS

_LAUNCHERS = {
    *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"),
}
# One Ctrl-C can arrive twice: from the terminal, and again from a launcher.
_ECHO_SECONDS = 0.5


@cache
def launchers() -> list[psutil.Process]:
    """The ancestors that are launchers. Call it early: one that has died is no longer an ancestor."""
    found = []
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if any(Path(word).name in _LAUNCHERS for word in ancestor.cmdline()[:4]):
                found.append(ancestor)
    return found


class StopRequest:
    """A thread listens, because Python's handlers do not run while the main thread waits in a collective."""

    def __init__(self) -> None:
        self.interrupted = False
        self.terminated = False
        self._first_interrupt: float | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        # nohup ignores SIGHUP, and means it.
        numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, lambda number, _: self._note(number)) for number in numbers}
        earlier_wakeup = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        listener = threading.Thread(target=self._listen, args=(read_end,), daemon=True)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier_wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            os.write(write_end, b"\0")
            listener.join()
            os.close(write_end)
            os.close(read_end)

    def _note(self, number: int) -> None:
        self.interrupted |= number == signal.SIGINT
        self.terminated |= number != signal.SIGINT

    def _listen(self, pipe: int) -> None:
        while True:
            numbers = os.read(pipe, 64) if select.select([pipe], [], [], 0.5)[0] else b""
            if 0 in numbers:
                return
            if signal.SIGINT in numbers:
                self._first_interrupt = self._first_interrupt or time.monotonic()
                if time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
                    os._exit(128 + signal.SIGINT)
            if not all(map(_is_alive, launchers())):
                self.terminated = True


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
