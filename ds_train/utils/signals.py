"""Handles the signals that ask a process to stop. It imports nothing slow, so a command can use it at once."""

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


OUT_OF_TIME = signal.SIGALRM  # never sent; it stands for reaching `max_hours`


def exit_code(number: int) -> int:
    """Return the exit code for a run that this signal stopped, as a shell reports it.

    Every signal but Ctrl-C counts as SIGTERM, so that scripts test for one code. Reaching `max_hours` gives 0.
    """
    if number == OUT_OF_TIME:
        return 0
    if number == signal.SIGINT:
        return 128 + signal.SIGINT
    return 128 + signal.SIGTERM


def exiting_on_a_signal() -> AbstractContextManager[None]:
    """Return a context in which a stop signal raises SystemExit, and ends the process by force a few seconds later.

    It is for all that a command does outside the training loop, where nothing needs saving.
    """
    return listening(_raise_system_exit, _start_exit_timer)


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
    """Return the stop signals, without SIGHUP if nohup has set it to be ignored."""
    ignores_hangups = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and ignores_hangups)]


def _listen(pipe: int, watch: Callable[[bytes], None]) -> None:
    """Pass the signal numbers that arrive in the pipe to `watch`, until told to stop. This runs in a thread."""
    while True:
        numbers = b""
        readable, _, _ = select.select([pipe], [], [], _POLL_SECONDS)
        if readable:
            numbers = os.read(pipe, _SIGNALS_PER_READ)
        if _STOP_LISTENING in numbers:
            return
        watch(numbers)


def _raise_system_exit(number: int) -> None:
    """Raise SystemExit with the exit code for this signal."""
    raise SystemExit(exit_code(number))


def _start_exit_timer(numbers: bytes) -> None:
    """Start a timer that forces the process to exit, if a stop signal is among these numbers.

    The main thread may be waiting for other ranks, or be inside a library that swallows SystemExit.
    """
    for number in numbers:
        if number in STOP_SIGNALS:
            threading.Thread(target=_exit_soon, args=(exit_code(number),), daemon=True).start()


def _exit_soon(status: int) -> None:
    """Wait a few seconds, and then end the process without any clean-up."""
    time.sleep(_SECONDS_TO_UNWIND)
    os._exit(status)
