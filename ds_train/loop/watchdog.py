"""Ends a run that has stalled, and writes every rank's stack to the log."""

import json
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ds_train import distributed
from ds_train.engine import runtime
from ds_train.monitoring import status
from ds_train.utils import files, log
from ds_train.utils.errors import RankError, RunError
from ds_train.utils.text import printable

# A stack that passes through one of these packages is waiting in a collective, or for a stream.
_COLLECTIVE_PACKAGES = ("torch/distributed", "deepspeed/comm", "torch/cuda", "ds_train/engine/gradients/buckets")

_MAX_GRACE_SECONDS = 5.0
_PATIENT_TIMEOUTS = 10
_MIN_PATIENT_SECONDS = 3600.0
_CHECKS_PER_TIMEOUT = 20
_MAX_CHECK_SECONDS = 1.0
_NOTE_POLL_SECONDS = 0.05


class _Note(NamedTuple):
    """A rank's report of its own state after the run has stalled.

    The smallest note marks the likely cause: a rank that is not waiting for the others, or else the one that made the
    least progress.
    """

    is_waiting: bool
    beats: int


class Watchdog:
    """Ends the run, and names the stalled rank, if `beat` is not called for `train_conf.timeout` seconds.

    Ranks cannot communicate once one has stalled, so each writes a note to the output folder and reads the others'.
    """

    def __init__(self, output_dir: Path, timeout: float) -> None:
        self.activity = ""  # what this rank was doing when it failed
        self._notes_folder = output_dir / distributed.from_master(f".stalled-{uuid.uuid4().hex}")
        self._timeout = timeout
        self._grace = min(_MAX_GRACE_SECONDS, timeout / 4)  # the wait for other ranks' notes; part of the time-out
        self._rank = distributed.rank()
        self._world_size = distributed.world_size()
        self._beats = 0
        self._last_beat = time.monotonic()
        self._patient_depth = 0  # how many `patient` blocks are open

    @property
    def longest_wait(self) -> float:
        """The time-out in seconds inside a `patient` block."""
        return max(_MIN_PATIENT_SECONDS, _PATIENT_TIMEOUTS * self._timeout)

    def beat(self) -> None:
        """Record that this rank has made progress."""
        self._beats += 1
        self._last_beat = time.monotonic()

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Extend the stall time-out tenfold, and to at least an hour, inside this block. It is for slow disk work."""
        self._patient_depth += 1
        try:
            yield
        finally:
            # Beat first, or the watching thread could compare the long wait with the normal time-out.
            self.beat()
            self._patient_depth -= 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Exit the process if the block stalls, and log any error in it that only this rank may have had."""
        if distributed.is_master():
            for earlier_notes in self._notes_folder.parent.glob(".stalled-*"):
                files.remove(earlier_notes)
        done = threading.Event()
        self.beat()
        watcher = threading.Thread(target=self._watch, args=(done, threading.get_ident()), daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            done.set()
            is_on_every_rank = isinstance(error, RunError) and not isinstance(error, RankError)
            if not is_on_every_rank:
                self._report_failure(error)
            raise
        finally:
            done.set()

    def _watch(self, done: threading.Event, main_thread: int) -> None:
        """Check for a stall until `done` is set. On a stall, report it and exit the process with code 1."""
        check_seconds = min(_MAX_CHECK_SECONDS, self._timeout / _CHECKS_PER_TIMEOUT)
        while not done.wait(check_seconds):
            if self._has_stalled():
                try:
                    self._report_stall(main_thread)
                finally:
                    os._exit(1)  # an exception would end only this thread

    def _has_stalled(self) -> bool:
        """Return whether the time-out has passed since the last beat.

        Inside a `patient` block, also return True as soon as another rank has reported a stall.
        """
        if self._patient_depth:
            limit = self.longest_wait
        else:
            limit = self._timeout - self._grace
        if time.monotonic() - self._last_beat > limit:
            return True
        # A rank in a `patient` block must answer when another reports a stall, or it would be named as the cause.
        return self._patient_depth > 0 and self._notes_folder.exists()

    def _report_stall(self, main_thread: int) -> None:
        """Log the main thread's stack, and find the stalled ranks through files. One rank then reports the error."""
        frame = sys._current_frames()[main_thread]
        stack = "".join(traceback.format_stack(frame))
        is_waiting = any(package in stack for package in _COLLECTIVE_PACKAGES) or self._waits_for_its_device()
        notes = self._exchange_notes(stack, is_waiting=is_waiting)
        # Only the lowest rank that answered prints the error, so that it appears once.
        speaker = min(notes, default=self._rank)
        if self._rank == speaker:
            culprits = self._culprits(notes)
            self._report_fatal_error(f"{culprits} stalled: no progress within train_conf.timeout={self._timeout:g} s")

    def _waits_for_its_device(self) -> bool:
        """Return whether this rank's GPU is still busy, or does not answer in time.

        NCCL's calls return at once, so a rank may wait for the others at any later read from its device.
        """
        answers = []
        asking = threading.Thread(target=lambda: answers.append(runtime.is_busy()), daemon=True)
        asking.start()
        asking.join(self._grace / 4)
        return answers != [False]

    def _report_failure(self, error: Exception) -> None:
        """Log this rank's error and stack.

        If the cause is a lost connection, raise a RankError naming the dead rank.
        """
        stack = "".join(traceback.format_exception(error)) + self.activity
        if distributed.lost_a_peer(error):
            notes = self._exchange_notes(stack, is_waiting=True)
            culprits = self._culprits(notes)
            raise RankError(f"{culprits} died. The last checkpoint is intact; stacks are in train.log.") from error

        log.write_from_any_rank(f"rank {self._rank} failed:\n{stack}")
        if self.activity:
            print(printable(f"rank {self._rank} failed while {self.activity}"), file=sys.stderr)

    def _exchange_notes(self, stack: str, *, is_waiting: bool) -> dict[int, _Note]:
        """Log this rank's stack, and write a note (a file) with its progress and whether it waits for other ranks.

        Return, by rank, the notes that appear within the grace period.
        """
        log.write_from_any_rank(f"stack of rank {self._rank}:\n{stack}")
        with suppress(OSError):
            self._notes_folder.mkdir(exist_ok=True)
            with files.atomic_write(self._notes_folder / str(self._rank)) as temporary:
                temporary.write_text(json.dumps(_Note(is_waiting, self._beats)))

        deadline = time.monotonic() + self._grace
        notes: dict[int, _Note] = {}
        while len(notes) < self._world_size and time.monotonic() < deadline:
            time.sleep(_NOTE_POLL_SECONDS)
            with suppress(OSError):  # the disk may be what has stalled the run
                notes = self._read_notes()
        return notes

    def _read_notes(self) -> dict[int, _Note]:
        """Read the files in which the ranks have reported their state after a stall, and return the reports by rank."""
        notes = {}
        for path in self._notes_folder.glob("[0-9]*"):  # a note that is still being written starts with a dot
            rank = int(path.name)
            notes[rank] = _Note(*json.loads(path.read_text()))
        return notes

    def _culprits(self, notes: dict[int, _Note]) -> str:
        """Return text such as "rank 1, 3" that names the ranks that wrote no note.

        If all wrote one, name those with the least progress, preferring ranks that are not waiting for the others.
        """
        ranks = [rank for rank in range(self._world_size) if rank not in notes]
        if not ranks:
            least = min(notes.values())
            ranks = [rank for rank in sorted(notes) if notes[rank] == least]
        return "rank " + ", ".join(str(rank) for rank in ranks)

    def _report_fatal_error(self, message: str) -> None:
        """Write the error to train.log and stderr, and record it as the run's failure for `ds-train status`."""
        log.write_from_any_rank(f"error: {message}")
        # Write directly to the file descriptor, because the stalled thread may hold the lock of sys.stderr.
        with suppress(OSError):
            os.write(2, f"error: {message}. Each rank's stack is in train.log.\n".encode())
        status.note_failure(self._notes_folder.parent, message)
