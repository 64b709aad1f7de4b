"""How a run is getting on: what it notes in its folder, and what another process can tell from that.

It does not import torch, so `ds-train status` answers at once.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ds_train.checkpoint.folder import LOCK, REPORT, TRAINING_BYTE, RunFolder, has_ledger
from ds_train.checkpoint.ledger import Ledger, Record
from ds_train.errors import RunError, UserError, one_line
from ds_train.text import printable

_STATUS = ".status.json"
_FAILURE = ".failure"  # any rank may write it, since rank 0 cannot learn another's error
_SILENT_SECONDS = 60  # after this, a run whose lock cannot be seen counts as dead
_KILLED = "it was killed, or its machine went down. Lack of memory and a job's time limit are the usual causes"

State = Literal["running", "stopped", "failed", "finished"]


class Status(Record):
    """The contents of .status.json, which rank 0 rewrites every second."""

    state: State = "running"
    error: str | None = None
    activity: str | None = None  # "training" or "validating"
    epoch: int | None = None  # counted from 1
    max_epoch: int | None = None
    step: int = 0
    done: float | None = None  # the share of the whole run
    seconds_left: float | None = None
    loss: float | None = None  # the mean since the data slice began
    host: str | None = None
    pid: int | None = None
    updated: float | None = None  # in seconds since 1970

    def updated_with(self, **changes: object) -> "Status":
        return self.model_copy(update=changes)

    def ended(self, state: State, error: str | None = None) -> "Status":
        done = 1.0 if state == "finished" else self.done
        return self.updated_with(state=state, error=error, activity=None, seconds_left=None, done=done)


def write(folder: Path, status: Status) -> None:
    """Not forced to the disk, and no reason to stop a run if it fails."""
    stamped = status.updated_with(host=socket.gethostname(), pid=os.getpid(), updated=time.time())
    temporary = folder / f"{_STATUS}.partial"
    with suppress(OSError):
        temporary.write_text(stamped.model_dump_json(), encoding="utf-8")
        temporary.replace(folder / _STATUS)


def as_written(folder: Path) -> Status | None:
    """The run's own last word. Earlier releases wrote none."""
    with suppress(OSError, ValidationError):
        return Status.model_validate_json((folder / _STATUS).read_bytes())
    return None


def note_failure(folder: Path, message: str) -> None:
    """The first rank to fail has the cause, so a later one's message does not replace it."""
    with suppress(OSError), (folder / _FAILURE).open("x", encoding="utf-8") as file:
        file.write(printable(message))


def forget_failure(folder: Path) -> None:
    with suppress(OSError):
        (folder / _FAILURE).unlink()


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, RunError) else one_line(error)


@contextmanager
def noting_a_failed_start(folder: Path) -> Iterator[None]:
    """A command that is refused leaves an earlier run as it was."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, UserError) and has_ledger(folder)):
            forget_failure(folder)
            note_failure(folder, describe(error))
        raise


def note_already_finished(folder: Path) -> None:
    """The run may have been killed after its last commit, or have had its length cut since it stopped."""
    forget_failure(folder)
    written = as_written(folder)
    if written and written.state != "finished":
        write(folder, written.ended("finished"))


def find_out(folder: RunFolder) -> Status:
    """Never call this in the run's own process: closing the lock's file there would let the lock go."""
    is_locked = _is_locked_for_training(folder.path)
    written = as_written(folder.path)  # read after the lock, or a run that has just ended would seem killed
    status = written or _from_the_ledger(folder.path, folder.ledger)
    if is_locked:
        return status.updated_with(state="running")

    with suppress(OSError):
        return status.ended("failed", (folder.path / _FAILURE).read_text(encoding="utf-8", errors="replace"))
    if written is None:
        RunFolder.existing(folder.path)
    if status.state != "running":
        return status

    lock_may_be_unseen = is_locked is None or status.host != socket.gethostname()
    if lock_may_be_unseen and time.time() - (status.updated or 0) < _SILENT_SECONDS:
        return status
    return status.ended("failed", _KILLED)


def _is_locked_for_training(folder: Path) -> bool | None:
    """None on a file system without locks. The test takes no lock itself, so it cannot get in a run's way."""
    try:
        with (folder / LOCK).open("rb") as lock:
            lock.seek(TRAINING_BYTE)
            try:
                os.lockf(lock.fileno(), os.F_TEST, 1)
            except OSError as error:
                return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    except OSError:
        return None
    return False


def _from_the_ledger(folder: Path, ledger: Ledger) -> Status:
    """Earlier releases scored the average, and wrote the report, only at the end."""
    status = Status(step=ledger.resume[0].step if ledger.resume else 0)
    has_scored_average = ledger.average is not None and bool(ledger.average.scores)
    if has_scored_average or (folder / REPORT).is_file():
        return status.ended("finished")
    return status.ended("stopped")
