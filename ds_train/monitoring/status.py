"""The status files that a run writes, and that `ds-train status` reads through `liveness`.

This module does not import torch, so that `ds-train status` answers quickly.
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
from ds_train.utils.files import atomic_write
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
        """Return a copy with these fields replaced."""
        return self.model_copy(update=changes)

    def ended(self, state: State, error: str | None = None) -> "Status":
        """Return a copy for a run that has ended in this state, without an activity or a time left."""
        done = 1.0 if state == "finished" else self.done
        return self.updated_with(state=state, error=error, activity=None, seconds_left=None, done=done)


def write(folder: Path, status: Status) -> None:
    """Replace the folder's status file, ignoring any OSError, which must not stop a run.

    This runs every second, so it does not wait for the disk.
    """
    with suppress(OSError), atomic_write(folder / _STATUS, durable=False) as temporary:
        temporary.write_text(_stamped_json(status), encoding="utf-8")


def _stamped_json(status: Status) -> str:
    """Return the status as JSON, with this host, this process's id and the current time."""
    return status.updated_with(host=socket.gethostname(), pid=os.getpid(), updated=time.time()).model_dump_json()


def as_written(folder: Path) -> Status | None:
    """Return the status that the run last wrote in this folder, or None. Earlier releases wrote none."""
    return read(folder / _STATUS)


def read(path: Path) -> Status | None:
    """Read a status file. Return None if it is missing or invalid."""
    with suppress(OSError, ValidationError):
        return Status.model_validate_json(path.read_bytes())
    return None


def start_note(folder: Path) -> Path:
    """Return the path of the status file for a run that is still starting up.

    It is in the user's cache, because a command writes nothing to its output folder until its checks have passed.
    """
    digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
    return cache_folder() / f"start-{digest[:32]}.json"


@contextmanager
def recording_startup(folder: Path) -> Iterator[None]:
    """Make `ds-train status` show the run as starting during the block, through a locked file in the user's cache.

    The file is deleted afterwards. If the block fails, it stays and holds the error.
    """
    remove_unused("start-*.json")
    path = start_note(folder)
    with path.open("a", encoding="utf-8") as note:

        def rewrite(status: Status) -> None:
            """Replace the contents of the open status file, ignoring any OSError."""
            with suppress(OSError):
                note.truncate(0)
                os.write(note.fileno(), _stamped_json(status).encode())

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
    """Return the error message that a failed run left in this folder, or None."""
    with suppress(OSError):
        return (folder / _FAILURE).read_text(encoding="utf-8", errors="replace")
    return None


def note_failure(folder: Path, message: str) -> None:
    """Record an error message in the folder, unless there is one already: the first rank to fail has the cause."""
    with suppress(OSError), (folder / _FAILURE).open("x", encoding="utf-8") as file:
        file.write(printable(message))


def forget_failure(folder: Path) -> None:
    """Delete the folder's recorded error message, if there is one."""
    with suppress(OSError):
        (folder / _FAILURE).unlink()


def describe(error: Exception) -> str:
    """Return an error's message for the status: in full for a RunError, and on one line for any other."""
    return str(error) if isinstance(error, RunError) else one_line(error)


@contextmanager
def recording_startup_failure(folder: Path) -> Iterator[None]:
    """Record an error from the block as the run's failure, and raise it again.

    A UserError in a folder that already has a run is not recorded, so that a refused command leaves that run's state
    unchanged.
    """
    try:
        yield
    except Exception as error:
        if not (isinstance(error, UserError) and has_ledger(folder)):
            forget_failure(folder)
            note_failure(folder, describe(error))
        raise


def note_already_finished(folder: Path) -> None:
    """Mark the status of a run that has nothing left to do as finished, and delete any recorded error.

    The run may have been killed after its last commit, or its limit may have been lowered since it stopped.
    """
    forget_failure(folder)
    written = as_written(folder)
    if written and written.state != "finished":
        write(folder, written.ended("finished"))
