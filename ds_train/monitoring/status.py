"""How a run is getting on: what it notes for `ds-train status`, which reads that through `liveness`.

It does not import torch, so `ds-train status` answers at once.
"""

import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ds_train.checkpoint.folder import has_ledger
from ds_train.checkpoint.ledger import Record
from ds_train.utils.errors import RunError, UserError, one_line
from ds_train.utils.text import printable
from ds_train.utils.user_cache import cache_folder, remove_unused

_STATUS = ".status.json"
_FAILURE = ".failure"  # any rank may write it, since rank 0 cannot learn another's error

State = Literal["running", "stopped", "failed", "finished"]


class Status(Record):
    """The contents of .status.json, which rank 0 rewrites every second."""

    state: State = "running"
    error: str | None = None
    activity: str | None = None  # "starting", "training" or "validating"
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
    temporary = folder / f"{_STATUS}.partial"
    with suppress(OSError):
        temporary.write_text(_stamped(status), encoding="utf-8")
        temporary.replace(folder / _STATUS)


def _stamped(status: Status) -> str:
    return status.updated_with(host=socket.gethostname(), pid=os.getpid(), updated=time.time()).model_dump_json()


def as_written(folder: Path) -> Status | None:
    """The run's own last word. Earlier releases wrote none."""
    return read(folder / _STATUS)


def read(path: Path) -> Status | None:
    with suppress(OSError, ValidationError):
        return Status.model_validate_json(path.read_bytes())
    return None


def start_note(folder: Path) -> Path:
    """It is in the user's cache, since a command that may yet be refused writes nothing in its output folder."""
    digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
    return cache_folder() / f"start-{digest[:32]}.json"


@contextmanager
def noting_the_start(folder: Path) -> Iterator[None]:
    """For the time until the run has its folder. The note is locked meanwhile, and stays only if the start fails."""
    remove_unused("start-*.json")
    path = start_note(folder)
    with path.open("a", encoding="utf-8") as note:

        def rewrite(status: Status) -> None:
            with suppress(OSError):
                note.truncate(0)
                os.write(note.fileno(), _stamped(status).encode())

        with suppress(OSError):  # another start has it, or the file system has no locks
            fcntl.lockf(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        rewrite(Status(activity="starting"))
        try:
            yield
        except Exception as error:
            rewrite(Status().ended("failed", printable(describe(error))))
            raise
        path.unlink(missing_ok=True)


def failure(folder: Path) -> str | None:
    with suppress(OSError):
        return (folder / _FAILURE).read_text(encoding="utf-8", errors="replace")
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
