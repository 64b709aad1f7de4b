"""Hears the signals that ask a process to stop. It imports nothing heavy, so a command hears them from its start."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_POLL_SECONDS = 0.5
_SIGNALS_PER_READ = 64
_STOP_LISTENING = b"\0"  # no signal has the number 0
_SECONDS_TO_UNWIND = 3


OUT_OF_TIME = signal.SIGALRM  # never sent: it is what a run that has reached `max_hours` says it was stopped by


def exit_status(number: int) -> int:
    """As a shell reports it. Every signal but Ctrl-C counts as SIGTERM, so that scripts test for one status."""
    if number == OUT_OF_TIME:
        return 0
    if number == signal.SIGINT:
        return 128 + signal.SIGINT
    return 128 + signal.SIGTERM


def exiting_on_a_signal() -> AbstractContextManager[None]:
    """For work that can be dropped at any moment: all that a command does outside the training loop."""
    return listening(_raise_system_exit, _exit_if_still_running)


@contextmanager
def listening(handle: Callable[[int], None], watch: Callable[[bytes], None]) -> Iterator[None]:
    """Handle the stop signals inside the block, and put the earlier handlers back after it.

    `handle` runs on the main thread, which does not happen while that waits in a collective. So `watch` is called
    from another thread, with the numbers that have arrived, and twice a second with none.
    """
    # Python lets only the main thread set handlers.
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    # Python writes a signal's number to this pipe as it arrives, whatever the main thread is doing.
    earlier_wakeup = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    earlier_handlers = {}
    for number in _signals_to_handle():
        earlier_handlers[number] = signal.signal(number, lambda number, frame: handle(number))
    listener = threading.Thread(target=_listen, args=(read_end, watch), daemon=True)
    listener.start()
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_wakeup)
        os.write(write_end, _STOP_LISTENING)
        listener.join()
        os.close(write_end)
        os.close(read_end)


def _signals_to_handle() -> list[int]:
    numbers: list[int] = []
    for number in STOP_SIGNALS:
        # nohup ignores SIGHUP, and means it.
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
        numbers.append(number)
    return numbers


def _listen(pipe: int, watch: Callable[[bytes], None]) -> None:
    while True:
        numbers = b""
        readable, _, _ = select.select([pipe], [], [], _POLL_SECONDS)
        if readable:
            numbers = os.read(pipe, _SIGNALS_PER_READ)
        if _STOP_LISTENING in numbers:
            return
        watch(numbers)


def _raise_system_exit(number: int) -> None:
    raise SystemExit(exit_status(number))


def _exit_if_still_running(numbers: bytes) -> None:
    """The main thread may be waiting for other ranks, or inside a library that swallows the exception."""
    for number in numbers:
        if number in STOP_SIGNALS:
            threading.Thread(target=_exit_soon, args=(exit_status(number),), daemon=True).start()


def _exit_soon(status: int) -> None:
    time.sleep(_SECONDS_TO_UNWIND)
    os._exit(status)
