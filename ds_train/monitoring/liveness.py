"""Works out a run's state from another process, using its status files and its locks. It does not import torch."""

import errno
import os
import socket
import time
from pathlib import Path

from ds_train.checkpoint.folder import LOCK, TRAINING_BYTE, RunFolder, checkpoint_name, has_ledger
from ds_train.monitoring import status as notes
from ds_train.monitoring.status import Status

_MAX_SECONDS_WITHOUT_UPDATE = 60  # after this, a run whose lock cannot be seen counts as dead
_KILLED = "it was killed, or its machine went down. Lack of memory and a job's time limit are the usual causes"


def current_status(folder: RunFolder) -> Status:
    """Return a run's current status, detecting also a run that is starting or was killed.

    Raise a UserError if the folder has no run. Never call this in the run's own process: closing the lock file there
    would release the lock.
    """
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
            return _failed_if_dead(start, is_starting)
        RunFolder.existing(folder.path)
    return _failed_if_dead(status, is_locked)


def last_known(folder: RunFolder) -> Status:
    """Return the status that the run last wrote, or infer one from the ledger if an earlier release wrote none."""
    written = notes.as_written(folder.path)
    if written:
        return written
    return Status(step=_saved_step(folder)).ended("finished" if _seems_finished(folder) else "stopped")


def _failed_if_dead(status: Status, is_locked: bool | None) -> Status:
    """Return the status, changed to "failed" if it says "running" but the run's process is gone.

    Where the lock cannot be seen, as from another machine, the run counts as gone after a minute without an update.
    """
    if status.state != "running":
        return status
    lock_may_be_unseen = is_locked is None or status.host != socket.gethostname()
    if lock_may_be_unseen and time.time() - (status.updated or 0) < _MAX_SECONDS_WITHOUT_UPDATE:
        return status
    return status.ended("failed", _KILLED)


def _is_locked(path: Path, byte: int) -> bool | None:
    """Return whether another process has locked this byte of the file, or None if that cannot be tested.

    The test takes no lock itself, so it cannot block a run.
    """
    try:
        with path.open("rb") as lock:
            lock.seek(byte)
            os.lockf(lock.fileno(), os.F_TEST, 1)
    except OSError as error:
        is_held = error.errno in (errno.EACCES, errno.EAGAIN) and error.filename is None  # not an error from `open`
        return True if is_held else None
    return False


def _saved_step(folder: RunFolder) -> int:
    """Return the step of the newest checkpoint that can be resumed from, or 0 if there is none."""
    return folder.ledger.resume[0].step if folder.ledger.resume else 0


def _seems_finished(folder: RunFolder) -> bool:
    """Guess from the ledger whether a run without a status file has finished.

    It has if it saved its last epoch, or made its final average. That average has scores, unlike one from `ds-train
    average`, unless the run has no validation.
    """
    ledger = folder.ledger
    if not ledger.checkpoints:
        return False
    newest = ledger.checkpoints[-1]
    if ledger.average and (ledger.average.scores or not newest.scores):
        return True
    max_epoch = (folder.recipe().get("train_conf") or {}).get("max_epoch")
    return max_epoch is not None and newest.name == checkpoint_name(max_epoch, 0)
