"""Where words go: ours to rank 0's screen and train.log, other libraries' to train.log alone."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path

from tqdm import tqdm

from ds_train import distributed
from ds_train.text import printable

log = distributed.get_logger("ds_train")
FILE_ONLY = {"file_only": True}  # as a record's `extra`, keeps it off the screen


class _Screen(logging.Handler):
    """Prints rank 0's records, through tqdm so that they do not break a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if not distributed.is_master() or getattr(record, "file_only", False):
            return
        prefix = ""
        if record.levelno >= logging.WARNING:
            prefix = "warning: "
        with suppress(OSError):  # a closed terminal must not stop the last save
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stdout)
            sys.stdout.flush()


class _File(logging.Handler):
    """Appends rank 0's records to train.log. It holds lines back until the run owns its output folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.path: Path | None = None
        self.waiting: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if distributed.is_master():
            self.write(printable(self.format(record)))

    def write(self, line: str) -> None:
        self.waiting.append(line + "\n")
        if self.path is not None:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.writelines(self.waiting)
            self.waiting.clear()


_screen = _Screen()
_file = _File()


def set_up(*, capture_libraries: bool = False) -> None:
    """Send our records to the screen and the file. A command line also takes over everyone else's."""
    ours = log.logger
    ours.setLevel(logging.INFO)
    ours.propagate = False
    ours.addHandler(_screen)
    ours.addHandler(_file)
    if capture_libraries:
        logging.captureWarnings(True)
        logging.basicConfig(level=logging.WARNING, handlers=[_file], force=True)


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
    log.logger.disabled = True
    try:
        yield
    finally:
        log.logger.disabled = False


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
            log.info(text, extra=FILE_ONLY)
