"""Puts a time limit on every check, and makes sure that a report is printed even if one hangs or fails."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import NoReturn

from ds_train import distributed
from ds_train.doctor.board import Board
from ds_train.doctor.findings import Finding, Report, name_ranks
from ds_train.utils.errors import one_line
from ds_train.utils.text import printable

_GRACE_SECONDS = 5  # for a rank that is alive to answer an alarm
_LISTEN_SECONDS = 0.2
_STANDARD_ERROR = 2

_NOT_RUN = Finding("other checks", "skipped", "they cannot run after this failure")
_SILENCE_ADVICE = "Look in that rank's own output for a crash, and in its node's system log for a lack of memory."


class Supervisor:
    """Runs the checks of one rank. When one raises or runs out of time, all ranks exit with code 1.

    They exit through `os._exit`, because a thread cannot be interrupted in a collective that never returns.
    """

    def __init__(self, report: Report, show: Callable[[Report], None]) -> None:
        self.cleanup = ExitStack()  # closed however the checks end
        self.board: Board | None = None  # once the ranks have met
        self._report = report
        self._show = show
        self._rank = distributed.rank()
        self._finished = threading.Event()
        self._ending = threading.Lock()  # never released: the first thread to end the checks is the only one

    def listen_for_alarms(self) -> None:
        """Start a thread that ends this rank as soon as another rank reports a failure."""
        threading.Thread(target=self._listen, args=(self.board,), daemon=True).start()

    @contextmanager
    def checking(self, check: str, seconds: float, advice: str) -> Iterator[None]:
        """Run the block as a check with a time limit.

        If it raises or is late, report that with the advice, and exit.
        """
        late_advice = f"{advice} If it is only slow, raise --timeout."
        too_late = Finding(check, "failed", f"no answer within {seconds:g} s", late_advice)
        timer = threading.Timer(seconds, self.give_up, [too_late])
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception as error:
            self.give_up(Finding(check, "failed", one_line(error), advice))
        finally:
            timer.cancel()

    def finish(self) -> None:
        """Show the report on rank 0, after all checks have run to their end."""
        self._ending.acquire()
        self._finished.set()
        if self._rank == 0:
            self._show(self._report)

    def give_up(self, failure: Finding | None) -> NoReturn:
        """Report a failure together with the other ranks, and exit.

        Any thread may call it. `failure` is None on a rank that only reacts to another's.
        """
        self._ending.acquire()
        try:
            failures: dict[int, Finding | None] = {}
            _try_for(2 * _GRACE_SECONDS, lambda: failures.update(self._exchange_failures(failure)))
            if failures:
                self._end_together(failures)
            else:
                self._end_without_a_store(failure)
        finally:
            os._exit(1)

    def _listen(self, board: Board) -> None:
        """Poll the ranks' shared store until the checks end. Exit if another rank fails, or the store is lost."""
        with suppress(RuntimeError):  # the store has gone, which is as bad
            while not board.has_alarm():
                if self._finished.wait(_LISTEN_SECONDS):
                    return
        self.give_up(None)

    def _exchange_failures(self, failure: Finding | None) -> dict[int, Finding | None]:
        """Tell the other ranks of this rank's failure, and return the failure of each rank that answers."""
        if self.board is None:
            return {}
        self.board.raise_alarm()
        notes = self.board.exchange("failure", failure and asdict(failure), _GRACE_SECONDS)
        return {rank: note and Finding(**note) for rank, note in notes.items()}

    def _end_together(self, failures: dict[int, Finding | None]) -> None:
        """Print one report with the failures of all ranks, clean up, and wait until the others are ready to exit."""
        board = self.board
        assert board is not None
        findings = _merged(failures)
        silent = [rank for rank in board.ranks if rank not in failures]
        if silent:
            findings.append(_silent_ranks_finding(silent))
        if self._rank == min(failures):
            self._show_with(findings)
        _try_for(_GRACE_SECONDS, self.cleanup.close)

        # A launcher kills all ranks as soon as one exits, so none may leave before the report is out.
        board.ranks = list(failures)
        _try_for(2 * _GRACE_SECONDS, lambda: board.exchange("leaving", None))
        if self._rank == 0 and len(failures) > 1:
            time.sleep(2 * _LISTEN_SECONDS)  # the store may end with this process, and the others are reading it

    def _end_without_a_store(self, failure: Finding | None) -> None:
        """Report a failure and clean up, when the ranks cannot communicate.

        Ranks 0 and 1 print the whole report, in case rank 0 has died, and the others print one line.
        """
        findings = []
        if failure:
            findings.append(failure)
        if self.board is not None:
            findings.append(_silent_ranks_finding([0]))
        if self._rank <= 1:
            self._show_with(findings)
        else:
            line = printable(f"error on rank {self._rank}: {findings[-1].detail}. {findings[-1].advice}\n")
            os.write(_STANDARD_ERROR, line.encode(errors="backslashreplace"))
        _try_for(_GRACE_SECONDS, self.cleanup.close)
        if self._rank > 1:
            time.sleep(_GRACE_SECONDS)  # or the launcher might kill rank 1 before it has spoken

    def _show_with(self, findings: list[Finding]) -> None:
        """Show the report so far, with these last findings."""
        self._show(Report(self._report.machines, [*self._report.findings, *findings, _NOT_RUN]))


def _merged(failures: dict[int, Finding | None]) -> list[Finding]:
    """Return each distinct failure once, naming the ranks that had it unless all did."""
    merged = []
    seen = []
    for failure in failures.values():
        if failure is None or failure in seen:
            continue
        seen.append(failure)
        ranks = [rank for rank in failures if failures[rank] == failure]
        if len(ranks) < len(failures):
            failure = replace(failure, detail=f"{failure.detail} (seen by {name_ranks(ranks)})")
        merged.append(failure)
    return merged


def _silent_ranks_finding(ranks: list[int]) -> Finding:
    """Return a failed finding that names the ranks that have stopped answering."""
    return Finding("ranks", "failed", f"{name_ranks(ranks)} stopped answering", _SILENCE_ADVICE)


def _try_for(seconds: float, action: Callable[[], object]) -> None:
    """Run an action in a thread, and wait for it at most this long. Ignore a RuntimeError or an OSError from it.

    A late action keeps running. The store or the disk that it uses may be the very thing that is broken.
    """

    def attempt() -> None:
        with suppress(RuntimeError, OSError):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
