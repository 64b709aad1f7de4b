"""What another process can tell of a run, from its notes and its locks. It does not import torch."""

import errno
import os
import socket
import time
from pathlib import Path

from ds_train.checkpoint.folder import LOCK, TRAINING_BYTE, RunFolder, checkpoint_name, has_ledger
from ds_train.monitoring import status as notes
from ds_train.monitoring.status import Status

_SILENT_SECONDS = 60  # after this, a run whose lock cannot be seen counts as dead
_KILLED = "it was killed, or its machine went down. Lack of memory and a job's time limit are the usual causes"


def find_out(folder: RunFolder) -> Status:
    """Never call this in the run's own process: closing a lock's file there would let the lock go."""
    start_note = notes.start_note(folder.path)
    is_starting = _is_locked(start_note, 0)
    start = notes.read(start_note)
    is_locked = _is_locked(folder.path / LOCK, TRAINING_BYTE)
    status = last_known(folder)  # read after the locks, or a run that has just ended would seem killed

    if is_starting and start and not (is_locked and status.state == "running"):
        return start.updated_with(step=_saved_step(folder))
    if is_locked:
        return status.updated_with(state="running")

    if error := notes.failure(folder.path):
        return status.ended("failed", error)
    if notes.as_written(folder.path) is None:
        if start and not has_ledger(folder.path):
            return _unless_dead(start, is_starting)
        RunFolder.existing(folder.path)
    return _unless_dead(status, is_locked)


def last_known(folder: RunFolder) -> Status:
    """The run's own last word, or for an earlier release's run, what its ledger shows."""
    written = notes.as_written(folder.path)
    if written:
        return written
    return Status(step=_saved_step(folder)).ended("finished" if _seems_finished(folder) else "stopped")


def _unless_dead(status: Status, is_locked: bool | None) -> Status:
    if status.state != "running":
        return status
    lock_may_be_unseen = is_locked is None or status.host != socket.gethostname()
    if lock_may_be_unseen and time.time() - (status.updated or 0) < _SILENT_SECONDS:
        return status
    return status.ended("failed", _KILLED)


def _is_locked(path: Path, byte: int) -> bool | None:
    """None on a file system without locks. The test takes no lock itself, so it cannot get in a run's way."""
    try:
        with path.open("rb") as lock:
            lock.seek(byte)
            os.lockf(lock.fileno(), os.F_TEST, 1)
    except OSError as error:
        is_held = error.errno in (errno.EACCES, errno.EAGAIN) and error.filename is None  # it was not `open`'s
        return True if is_held else None
    return False


def _saved_step(folder: RunFolder) -> int:
    return folder.ledger.resume[0].step if folder.ledger.resume else 0


def _seems_finished(folder: RunFolder) -> bool:
    """Only the end of a run scores its average. `ds-train average` does not, and nor does a run without validation."""
    ledger = folder.ledger
    if not ledger.checkpoints:
        return False
    newest = ledger.checkpoints[-1]
    if ledger.average and (ledger.average.scores or not newest.scores):
        return True
    max_epoch = (folder.recipe().get("train_conf") or {}).get("max_epoch")
    return max_epoch is not None and newest.name == checkpoint_name(max_epoch, 0)
