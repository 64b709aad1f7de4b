"""Prints the doctor's report as tables, or as JSON."""

import os
import sys
from dataclasses import asdict

from ds_train.doctor.findings import Finding, Machine, Report
from ds_train.metrics.memory import size
from ds_train.utils import terminal
from ds_train.utils.text import json_line, printable

_STANDARD_OUTPUT = 1
_STANDARD_ERROR = 2
_MACHINE_COLUMNS = ["rank", "host", "device", "memory", "cores", "shared memory", "open files"]


class Printer:
    """Keeps standard output for the report. Whatever else this process prints goes to standard error."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        # The descriptor itself is redirected, and never restored: NCCL prints from C++, also at exit.
        sys.stdout.flush()
        self._stream = os.fdopen(os.dup(_STANDARD_OUTPUT), "w", encoding="utf-8", errors="backslashreplace")
        os.dup2(_STANDARD_ERROR, _STANDARD_OUTPUT)

    def show(self, report: Report) -> None:
        """Print the report on the original standard output."""
        if self._as_json:
            text = _as_json_line(report)
        else:
            text = printable(_table(report))
        print(text, file=self._stream, flush=True)


def _as_json_line(report: Report) -> str:
    """Format the report as one line of JSON."""
    ranks = [asdict(machine) for machine in report.machines]
    checks = [asdict(finding) for finding in report.findings]
    return json_line({"ok": report.ok, "ranks": ranks, "checks": checks})


def _table(report: Report) -> str:
    """Format the report as text: the ranks, the checks, any advice, and the verdict."""
    parts = []
    if report.machines:
        parts.append(terminal.table([_MACHINE_COLUMNS, *map(_machine_row, report.machines)], justify="left"))
    parts.append(terminal.table([["check", "result", ""], *map(_finding_row, report.findings)], justify="left"))
    parts += _advice(report.findings)
    parts.append(_verdict(report))
    return "\n\n".join(parts)


def _machine_row(machine: Machine) -> list[str]:
    """Return the table cells that describe one rank's machine."""
    shared_memory = "-"
    if machine.shared_memory is not None:
        shared_memory = size(machine.shared_memory)
    return [
        str(machine.rank),
        machine.host,
        f"{machine.device} {machine.device_name}".strip(),
        size(machine.memory),
        str(machine.cores),
        shared_memory,
        str(machine.open_files or "no limit"),
    ]


def _finding_row(finding: Finding) -> list[str]:
    """Return the table cells for one check: its name, its result and the details."""
    status: str = finding.status
    if status == "failed":
        status = status.upper()
    return [finding.check, status, finding.detail]


def _advice(findings: list[Finding]) -> list[str]:
    """Return a paragraph for each piece of advice, under the names of the checks that it is for."""
    paragraphs = []
    for advice in dict.fromkeys(finding.advice for finding in findings if finding.advice):
        checks = dict.fromkeys(finding.check for finding in findings if finding.advice == advice)
        paragraphs.append(f"{'; '.join(checks)}:\n  {advice}")
    return paragraphs


def _verdict(report: Report) -> str:
    """Return the last line, which says whether the checks passed, and counts their results."""
    statuses = [finding.status for finding in report.findings]
    counts = (
        f"{statuses.count('ok')} ok, {statuses.count('failed')} failed, "
        f"{statuses.count('warning')} with a warning, {statuses.count('skipped')} skipped"
    )
    if report.ok:
        return f"Passed: {counts}."
    return f"FAILED: {counts}."
