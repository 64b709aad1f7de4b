"""Where words go: ours to rank 0's screen and train.log, other libraries' to train.log alone.

It does not import torch, so a command can speak before that has loaded.
"""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ds_train.utils import launcher, terminal
from ds_train.utils.text import printable

log = logging.getLogger("ds_train")
# As a record's `extra`:
FILE_ONLY = {"file_only": True}  # keeps it off the screen
_ASIDE = {"is_aside": True}  # keeps it out of a standard output that is piped


class _Screen(logging.Handler):
    """Prints rank 0's records, through tqdm so that they do not break a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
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
        self._said_by_libraries: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if launcher.rank() == 0 and not self._is_repeated(record):
            self.write(printable(self.format(record)))

    def write(self, line: str) -> None:
        self.waiting.append(line + "\n")
        if self.path is not None:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.writelines(self.waiting)
            self.waiting.clear()

    def _is_repeated(self, record: logging.LogRecord) -> bool:
        """Some libraries warn of the same thing at every batch."""
        if record.name == log.name or record.levelno != logging.WARNING:
            return False
        message = record.getMessage()
        is_repeated = message in self._said_by_libraries
        self._said_by_libraries.add(message)
        return is_repeated


_screen = _Screen()
_file = _File()


def set_up(*, capture_libraries: bool = False) -> None:
    """Send our records to the screen and the file. A command line also takes over everyone else's."""
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(_screen)
    log.addHandler(_file)
    if capture_libraries:
        logging.captureWarnings(True)
        logging.basicConfig(level=logging.WARNING, handlers=[_file], force=True)


def show(text: str, stream: TextIO) -> None:
    """Print on any rank, without secrets or control characters, and within a terminal's width."""
    text = printable(text)
    if stream.isatty():
        text = terminal.wrapped(text, terminal.width())
    with suppress(OSError):  # a closed terminal must not stop the last save
        tqdm.write(text, file=stream)
        stream.flush()


def on_terminal(text: str) -> dict[str, Any]:
    """As a record's `extra`, gives a terminal a shorter text than a file gets. An empty one is not shown."""
    return {"on_terminal": text}


def announce(work: str) -> None:
    """Say what the user is about to wait for."""
    log.info(f"{work} ...", extra=_ASIDE)


def announce_import(module: str, library: str) -> None:
    """Before the import of a library that takes seconds."""
    if module not in sys.modules:
        announce(f"loading {library}")


def log_table(rows: list[list[str]]) -> None:
    """With a blank line above it."""
    if rows:
        fitted = terminal.table(rows, terminal.width())
        log.info(f"\n{terminal.table(rows)}", extra=on_terminal(f"\n{fitted}"))


def capture(name: str) -> None:
    """Keep a library that has its own handlers off the screen."""
    logger = logging.getLogger(name)
    logger.handlers = [_file]
    logger.propagate = False


@cache
def warn_once(message: str) -> None:
    """For code that runs many times, and would find the same each time."""
    log.warning(message)


def write_to(path: Path | None) -> None:
    """Name the log file. With None, lines are held back until one is named."""
    _file.path = path


def write_from_any_rank(text: str) -> None:
    """Append to the log file on whichever rank calls this, for failures that rank 0 cannot know of."""
    _file.write(printable(text))


@contextmanager
def muted() -> Iterator[None]:
    """Drop our records, for a dry run of something that will say the same again."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


@contextmanager
def quietly() -> Iterator[None]:
    """Send what a library prints to the file."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        text = printed.getvalue().strip()
        if text:
            _file.handle(logging.LogRecord("printed", logging.WARNING, "", 0, text, None, None))
