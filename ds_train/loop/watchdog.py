"""Ends a job that has stalled, with every rank's stack in the log."""

import json
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ds_train import distributed, log
from ds_train.checkpoint import files
from ds_train.errors import RankError, RunError
from ds_train.text import printable

T = TypeVar("T")

# How torch says that a peer has gone.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL", "Timed out waiting")
_WAITING_IN = (f"torch{os.sep}distributed", f"deepspeed{os.sep}comm")


class Watchdog:
    """Ranks cannot talk once one has stalled, so each leaves a note in the output folder and reads the others'."""

    def __init__(self, output_dir: Path, timeout: float) -> None:
        self.activity = ""  # what this rank was doing when it failed
        self._notes = output_dir / distributed.from_master(f".stalled-{uuid.uuid4().hex}")
        self._timeout = timeout
        self._grace = min(5.0, timeout / 4)  # for the other ranks' notes; part of the time-out
        self._rank, self._ranks = distributed.rank(), distributed.world_size()
        self._beats = 0
        self._last_beat = time.monotonic()
        self._patience = 0

    def beat(self) -> None:
        self._beats += 1
        self._last_beat = time.monotonic()

    def beating(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.beat()

    @contextmanager
    def patient(self) -> Iterator[None]:
        """For disk work, and for waiting on ranks that are still busy. Ten time-outs, and at least an hour."""
        self._patience += 1
        try:
            yield
        finally:
            self.beat()
            self._patience -= 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        for earlier in self._notes.parent.glob(".stalled-*") if distributed.is_master() else ():
            files.remove(earlier)
        done = threading.Event()
        self.beat()
        threading.Thread(target=self._watch, args=(done, threading.get_ident()), daemon=True).start()
        try:
            yield
        except Exception as error:
            done.set()
            if isinstance(error, RankError) or not isinstance(error, RunError):
                self._report_failure(error)
            raise
        finally:
            done.set()

    def _watch(self, done: threading.Event, main_thread: int) -> None:
        while not done.wait(min(1.0, self._timeout / 20)):
            limit = max(3600.0, 10 * self._timeout) if self._patience else self._timeout - self._grace
            if time.monotonic() - self._last_beat > limit or (self._patience and self._notes.exists()):
                stack = "".join(traceback.format_stack(sys._current_frames()[main_thread]))
                waits = any(place in stack for place in _WAITING_IN)
                culprits, speaks = self._exchange(stack, waits=waits)
                if speaks:
                    self._say(f"{culprits} stalled: no progress within train_conf.timeout={self._timeout:g} s")
                os._exit(1)

    def _report_failure(self, error: Exception) -> None:
        lost_a_peer = isinstance(error, RuntimeError) and any(words in str(error) for words in _LOST_PEER)
        stack = "".join(traceback.format_exception(error)) + self.activity
        if not lost_a_peer or self._ranks == 1:
            log.write_from_any_rank(f"rank {self._rank} failed:\n{stack}")
            if self.activity:
                print(printable(f"rank {self._rank} failed while {self.activity}"), file=sys.stderr)
            return
        culprits, _ = self._exchange(stack, waits=True)
        raise RankError(f"{culprits} died. The last checkpoint is whole; stacks are in train.log.") from error

    def _exchange(self, stack: str, *, waits: bool) -> tuple[str, bool]:
        """Which ranks are to blame, and whether this rank is the one to say so."""
        log.write_from_any_rank(f"stack of rank {self._rank}:\n{stack}")
        with suppress(OSError):
            self._notes.mkdir(exist_ok=True)
            with files.atomic_write(self._notes / str(self._rank)) as note:
                note.write_text(json.dumps([waits, self._beats]))
        deadline = time.monotonic() + self._grace
        notes: dict[int, list[int]] = {}
        while len(notes) < self._ranks and time.monotonic() < deadline:
            time.sleep(0.05)
            notes = {int(path.name): json.loads(path.read_text()) for path in self._notes.glob("[0-9]*")}
        silent = [rank for rank in range(self._ranks) if rank not in notes]
        culprits = silent or [rank for rank, note in sorted(notes.items()) if note == min(notes.values())]
        return f"rank {', '.join(map(str, culprits))}", self._rank == min(notes, default=self._rank)

    def _say(self, message: str) -> None:
        log.write_from_any_rank(f"error: {message}")
        with suppress(OSError):
            os.write(2, f"error: {message}. Each rank's stack is in train.log.\n".encode())
