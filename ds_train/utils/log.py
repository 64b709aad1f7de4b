"""Logging. Our messages go to rank 0's screen and to train.log, and other libraries' go only to train.log.

This module does not import torch, so a command can print before torch has loaded.
"""

import io
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from ds_train.utils import launcher, terminal
from ds_train.utils.text import printable

log = logging.getLogger("ds_train")
# Values for the `extra` argument of a log call.
FILE_ONLY = {"file_only": True}  # keeps the message off the screen
_ASIDE = {"is_aside": True}  # sends the message to stderr if stdout is piped
_SECONDS_BETWEEN_PROGRESS_LINES = 15

Step = TypeVar("Step")


class _Screen(logging.Handler):
    """Prints rank 0's records, through tqdm so that they do not break a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record on rank 0, unless it is meant only for the file."""
        if launcher.rank() != 0 or getattr(record, "file_only", False):
            return
        stream = sys.stdout
        if getattr(record, "is_aside", False) and not stream.isatty():
            stream = sys.stderr
        message = record.getMessage()
        if stream.isatty():
            message = getattr(record, "on_terminal", message)
        if record.levelno >= logging.WARNING:
            message = f"warning: {message}"
        if message or not stream.isatty():
            show(message, stream)


class _File(logging.Handler):
    """Appends rank 0's records to train.log. It holds lines back until the run owns its output folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.path: Path | None = None
        self.waiting: list[str] = []
        self._library_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Append a log record to train.log on rank 0, unless it is a library's repeated warning."""
        if launcher.rank() == 0 and not self._is_repeated(record):
            self.write(printable(self.format(record)))

    def write(self, line: str) -> None:
        """Append a line to the log file, or keep it in memory while there is no file yet."""
        self.waiting.append(line + "\n")
        if self.path is not None:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.writelines(self.waiting)
            self.waiting.clear()

    def _is_repeated(self, record: logging.LogRecord) -> bool:
        """Return whether a library has logged this warning before, and remember it. Some repeat one at every batch."""
        if record.name == log.name or record.levelno != logging.WARNING:
            return False
        message = record.getMessage()
        is_repeated = message in self._library_warnings
        self._library_warnings.add(message)
        return is_repeated


_screen = _Screen()
_file = _File()


def set_up(*, capture_libraries: bool = False) -> None:
    """Send our log records to the screen and to train.log. `capture_libraries` sends all others to the file too."""
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(_screen)
    log.addHandler(_file)
    if capture_libraries:
        logging.captureWarnings(True)
        logging.basicConfig(level=logging.WARNING, handlers=[_file], force=True)


def show(text: str, stream: TextIO) -> None:
    """Print text on this rank, without secrets or control characters, and wrapped to the terminal's width."""
    text = printable(text)
    if stream.isatty():
        text = terminal.wrapped(text, terminal.width())
    with suppress(OSError):  # a closed terminal must not stop the last save
        tqdm.write(text, file=stream)
        stream.flush()


def on_terminal(text: str) -> dict[str, Any]:
    """Return the `extra` for a log call that shows this text on a terminal in place of the full message.

    An empty text shows nothing there.
    """
    return {"on_terminal": text}


def announce(work: str) -> None:
    """Tell the user what slow work is starting, as in "building the model ..."."""
    log.info(f"{work} ...", extra=_ASIDE)


def announce_import(module: str, library: str) -> None:
    """Tell the user that a slow library is being loaded, unless it is loaded already."""
    if module not in sys.modules:
        announce(f"loading {library}")


def with_progress(steps: Sequence[Step], work: str) -> Iterator[Step]:
    """Yield the steps of some work, and show how far it is: in a bar, or without a terminal in a line now and then."""
    if not steps:
        return
    announce(work)
    began = logged = time.monotonic()
    layout = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    bar = terminal.bar(iterable=steps, desc=work, bar_format=layout, disable=True if launcher.rank() else None)
    for done, step in enumerate(bar, start=1):
        yield step
        now = time.monotonic()
        if bar.disable and now - logged > _SECONDS_BETWEEN_PROGRESS_LINES:
            left = (now - began) / done * (len(steps) - done)
            log.info(f"{work}: {done / len(steps):.0%}, {terminal.clock(left)} left")
            logged = now


def log_table(rows: list[list[str]]) -> None:
    """Log rows of cells as an aligned table, after a blank line."""
    if rows:
        fitted = terminal.table(rows, terminal.width())
        log.info(f"\n{terminal.table(rows)}", extra=on_terminal(f"\n{fitted}"))


def capture(name: str) -> None:
    """Send the logger of that name to train.log only. This is for a library that installs its own handlers."""
    logger = logging.getLogger(name)
    logger.handlers = [_file]
    logger.propagate = False


@cache
def warn_once(message: str) -> None:
    """Log a warning only the first time that this message is given."""
    log.warning(message)


def write_to(path: Path | None) -> None:
    """Set the path of the log file. With None, lines are kept in memory until a path is set."""
    _file.path = path


def write_from_any_rank(text: str) -> None:
    """Append to the log file on whichever rank calls this, for failures that rank 0 cannot know of."""
    _file.write(printable(text))


@contextmanager
def muted() -> Iterator[None]:
    """Suppress our log messages inside the block. This is for a check that will be repeated later."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


@contextmanager
def quietly() -> Iterator[None]:
    """Send whatever is printed to stdout inside the block to train.log, and not to the screen."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text = printed.getvalue().strip()
        if text:
            _file.handle(logging.LogRecord("printed", logging.WARNING, "", 0, text, None, None))
