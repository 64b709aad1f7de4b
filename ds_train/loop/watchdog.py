"""Ends a job that has stalled, with every rank's stack in the log."""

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
    """What a rank says of itself once the job has stalled.

    The least note is the culprit's: a rank that is not waiting for the others, or else the one that did least.
    """

    is_waiting: bool
    beats: int


class Watchdog:
    """Ends the job, and names the rank to blame, when the loop has not called `beat` for `train_conf.timeout`.

    Ranks cannot talk once one has stalled, so each leaves a note in the output folder and reads the others'.
    """

    def __init__(self, output_dir: Path, timeout: float) -> None:
        self.activity = ""  # what this rank was doing when it failed
        self._notes_folder = output_dir / distributed.from_master(f".stalled-{uuid.uuid4().hex}")
        self._timeout = timeout
        self._grace = min(_MAX_GRACE_SECONDS, timeout / 4)  # for the other ranks' notes; part of the time-out
        self._rank = distributed.rank()
        self._world_size = distributed.world_size()
        self._beats = 0
        self._last_beat = time.monotonic()
        self._patient_depth = 0  # how many `patient` blocks are open

    @property
    def longest_wait(self) -> float:
        """In seconds, within a `patient` block."""
        return max(_MIN_PATIENT_SECONDS, _PATIENT_TIMEOUTS * self._timeout)

    def beat(self) -> None:
        """Record that this rank has made progress."""
        self._beats += 1
        self._last_beat = time.monotonic()

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Allow ten time-outs, and at least an hour: for work on the disk."""
        self._patient_depth += 1
        try:
            yield
        finally:
            # The beat comes first, or the watching thread could hold the long wait against the usual limit.
            self.beat()
            self._patient_depth -= 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block for a stall from another thread, and log an error that only this rank may have met."""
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
        check_seconds = min(_MAX_CHECK_SECONDS, self._timeout / _CHECKS_PER_TIMEOUT)
        while not done.wait(check_seconds):
            if self._has_stalled():
                try:
                    self._report_stall(main_thread)
                finally:
                    os._exit(1)  # an exception would end only this thread

    def _has_stalled(self) -> bool:
        if self._patient_depth:
            limit = self.longest_wait
        else:
            limit = self._timeout - self._grace
        if time.monotonic() - self._last_beat > limit:
            return True
        # A patient rank must answer as soon as another has given up, or it would be blamed for its silence.
        return self._patient_depth > 0 and self._notes_folder.exists()

    def _report_stall(self, main_thread: int) -> None:
        frame = sys._current_frames()[main_thread]
        stack = "".join(traceback.format_stack(frame))
        is_waiting = any(package in stack for package in _COLLECTIVE_PACKAGES) or self._waits_for_its_device()
        notes = self._exchange_notes(stack, is_waiting=is_waiting)
        # The lowest rank that answered speaks for all, so that the error prints once.
        speaker = min(notes, default=self._rank)
        if self._rank == speaker:
            culprits = self._culprits(notes)
            self._print_error(f"{culprits} stalled: no progress within train_conf.timeout={self._timeout:g} s")

    def _waits_for_its_device(self) -> bool:
        """NCCL's calls return at once, so a rank waits for the others at its next read of the device, anywhere."""
        answers = []
        asking = threading.Thread(target=lambda: answers.append(runtime.is_busy()), daemon=True)
        asking.start()
        asking.join(self._grace / 4)
        return answers != [False]

    def _report_failure(self, error: Exception) -> None:
        """Log this rank's error. If it only shows that another rank has died, raise one that names that rank."""
        stack = "".join(traceback.format_exception(error)) + self.activity
        if distributed.lost_a_peer(error):
            notes = self._exchange_notes(stack, is_waiting=True)
            culprits = self._culprits(notes)
            raise RankError(f"{culprits} died. The last checkpoint is whole; stacks are in train.log.") from error

        log.write_from_any_rank(f"rank {self._rank} failed:\n{stack}")
        if self.activity:
            print(printable(f"rank {self._rank} failed while {self.activity}"), file=sys.stderr)

    def _exchange_notes(self, stack: str, *, is_waiting: bool) -> dict[int, _Note]:
        """Log this rank's stack and leave its note. Return, by rank, the notes that come within the grace period."""
        log.write_from_any_rank(f"stack of rank {self._rank}:\n{stack}")
        with suppress(OSError):
            self._notes_folder.mkdir(exist_ok=True)
            with files.atomic_write(self._notes_folder / str(self._rank)) as temporary:
                temporary.write_text(json.dumps(_Note(is_waiting, self._beats)))

        deadline = time.monotonic() + self._grace
        notes: dict[int, _Note] = {}
        while len(notes) < self._world_size and time.monotonic() < deadline:
            time.sleep(_NOTE_POLL_SECONDS)
            with suppress(OSError):  # the disk may be what has stalled the job
                notes = self._read_notes()
        return notes

    def _read_notes(self) -> dict[int, _Note]:
        notes = {}
        for path in self._notes_folder.glob("[0-9]*"):  # a note that is still being written starts with a dot
            rank = int(path.name)
            notes[rank] = _Note(*json.loads(path.read_text()))
        return notes

    def _culprits(self, notes: dict[int, _Note]) -> str:
        """The ranks to blame, as "rank 1, 3": those that left no note, or else those with the least note."""
        ranks = [rank for rank in range(self._world_size) if rank not in notes]
        if not ranks:
            least = min(notes.values())
            ranks = [rank for rank in sorted(notes) if notes[rank] == least]
        return "rank " + ", ".join(str(rank) for rank in ranks)

    def _print_error(self, message: str) -> None:
        log.write_from_any_rank(f"error: {message}")
        # Straight to the descriptor: the stalled thread may hold the lock of sys.stderr.
        with suppress(OSError):
            os.write(2, f"error: {message}. Each rank's stack is in train.log.\n".encode())
        status.note_failure(self._notes_folder.parent, message)
