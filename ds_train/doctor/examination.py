"""Runs the checks of `ds-train doctor` in order. Every rank arrives at the same findings."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from ds_train.distributed.rendezvous import call_roll
from ds_train.doctor import links
from ds_train.doctor.board import Board
from ds_train.doctor.findings import Finding, Machine, Report, name_ranks
from ds_train.doctor.supervisor import Supervisor
from ds_train.utils import launcher, log
from ds_train.utils.errors import UserError

_IMPORT_SECONDS = 120  # added to the time-out: on a network disk, a first import is slow
_LOOKING_SECONDS = 10  # added to the time-out: a new file may take seconds to show on a network disk
_TIMEOUTS_TO_MEET = 4  # a rank may wait in turn for the store, for rank 0, and for the others
_TIMEOUTS_PER_CASE = 4
_COMPILING_SECONDS = 600  # added to the time-out

_MEETING_ADVICE = "MASTER_ADDR must be rank 0's host, and MASTER_PORT a free port that every node can reach."
_ABSENCE_ADVICE = (
    "See that the launcher starts every rank, and look in the missing one's output for a crash. "
    f"{_MEETING_ADVICE} If it is only slow, raise --timeout."
)
_IMPORT_ADVICE = "Check that `python -c 'import deepspeed'` and nvidia-smi work on that rank's node."
_DEVICES_ADVICE = "Start one rank for each GPU of a node: torchrun's --nproc_per_node, or deepspeed's --num_gpus."


def examine(folder: Path | None, timeout: float, show: Callable[[Report], None], *, times_steps: bool) -> Report:
    """Run all checks, and return the report. All ranks must call it.

    One rank passes the report to `show`. If the checks cannot be finished, the process exits with code 1.
    """
    return _Examination(timeout, show).run(folder, times_steps=times_steps)


class _Examination:
    """One run of all the checks.

    Each check imports its own modules, so that a broken installation of DeepSpeed is reported as a finding too.
    """

    def __init__(self, timeout: float, show: Callable[[Report], None]) -> None:
        self._timeout = timeout
        self._report = Report()
        self._findings = self._report.findings
        self._supervisor = Supervisor(self._report, show)

    def run(self, folder: Path | None, *, times_steps: bool) -> Report:
        """Run the checks one after another, show the report, and return it."""
        with log.quietly(), log.muted(), self._supervisor.cleanup:
            board = self._meet()
            self._describe_machines(board)
            self._join()
            self._check_device_links()
            shared_folder = self._check_folder(folder)
            self._train(shared_folder)
            if times_steps:
                self._time_steps()
        self._supervisor.finish()
        return self._report

    def _meet(self) -> Board:
        """Check that all ranks can reach each other, and return their shared message board. Exit if one is missing."""
        with self._supervisor.checking("ranks", _TIMEOUTS_TO_MEET * self._timeout, _MEETING_ADVICE):
            place = launcher.discover()
            roll = call_roll(place, timedelta(seconds=self._timeout))
        if roll.store is None:
            self._supervisor.give_up(self._missing_ranks_finding(roll.absent))

        present = [rank for rank in range(place.world_size) if rank not in roll.absent]
        board = Board(roll.store, place.rank, present)
        self._supervisor.board = board
        if roll.absent:
            self._supervisor.give_up(self._missing_ranks_finding(roll.absent))
        self._supervisor.listen_for_alarms()
        self._findings.append(Finding("ranks", "ok", f"{len(present)} of {place.world_size} arrived"))
        return board

    def _missing_ranks_finding(self, ranks: list[int]) -> Finding:
        """Return a failed finding that names the ranks that did not connect in time."""
        host, port = launcher.master_address()
        detail = f"{name_ranks(ranks)} did not arrive at {host}:{port} within {self._timeout:g} s"
        return Finding("ranks", "failed", detail, _ABSENCE_ADVICE)

    def _describe_machines(self, board: Board) -> None:
        """Add every rank's hardware and package versions to the report, with the findings about them.

        Exit if the ranks have different kinds of device.
        """
        with self._supervisor.checking("installation", self._timeout + _IMPORT_SECONDS, _IMPORT_ADVICE):
            from ds_train.doctor import machines, versions

            notes = board.exchange("machine", asdict(machines.this_machine()))
            self._report.machines = [Machine(**note) for note in notes.values()]
        self._findings += versions.judge(self._report.machines)
        self._findings += machines.judge(self._report.machines)

        # Ranks with different back ends would wait for each other in vain.
        kinds = {machine.device.partition(":")[0] for machine in self._report.machines}
        if len(kinds) > 1:
            detail = f"the ranks have different kinds of device: {', '.join(sorted(kinds))}"
            self._supervisor.give_up(Finding("devices", "failed", detail, "Give every rank a GPU that torch can use."))

    def _join(self) -> None:
        """Make the process group, and test an all-reduce over gloo."""
        from ds_train.startup.process import start_process

        with self._supervisor.checking("gloo", self._timeout, links.GLOO_ADVICE):
            try:
                start_process(keep_freed_memory=False)
            except UserError as error:
                self._supervisor.give_up(Finding("devices", "failed", str(error), _DEVICES_ADVICE))
            self._findings.append(links.check_gloo())

    def _check_device_links(self) -> None:
        """Test an all-reduce on the GPUs, even with one rank, and record the finding. Do nothing on the CPU."""
        from ds_train.engine import runtime

        if runtime.is_cpu():
            return
        with self._supervisor.checking(links.device_backend(), self._timeout, links.DEVICE_ADVICE):
            self._findings.append(links.check_device(runtime.device()))

    def _check_folder(self, folder: Path | None) -> Path | None:
        """Check that all ranks share the folder and can write in it, and record the finding.

        Return the folder if they can, and otherwise None.
        """
        from ds_train.doctor import folders

        if folder is None:
            self._findings.append(Finding("folder", "skipped", "none was given"))
            return None
        with self._supervisor.checking("folder", self._timeout + _LOOKING_SECONDS, folders.ADVICE):
            finding = folders.check(folder)
        self._findings.append(finding)
        if finding.status == "failed":
            return None
        return folder

    def _train(self, shared_folder: Path | None) -> None:
        """Run the training self-test at each ZeRO stage and precision, and record the findings."""
        from ds_train.doctor import folders, self_test

        with self._supervisor.checking("self-test", self._timeout + _LOOKING_SECONDS, folders.SCRATCH_ADVICE):
            scratch = folders.make_scratch(shared_folder, self._supervisor.cleanup)
        if not scratch.is_shared:
            detail = "the ranks share no temporary folder; give a FOLDER on a shared disk"
            self._findings.append(Finding("save and resume", "skipped", detail))

        for case in self_test.cases():
            with self._supervisor.checking(case.name, _TIMEOUTS_PER_CASE * self._timeout, self_test.ADVICE):
                self._findings.append(self_test.SelfTest(scratch).run(case))

    def _time_steps(self) -> None:
        """Time the ways to run a large model, and record the findings. Do nothing without a CUDA GPU."""
        from ds_train.doctor import speed
        from ds_train.engine import runtime

        if runtime.device().type == "cuda":
            with self._supervisor.checking(speed.CHECK, self._timeout + _COMPILING_SECONDS, speed.ADVICE):
                self._findings += speed.check()
