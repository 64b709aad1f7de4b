"""The results of the doctor's checks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    """The result of one check, and one row of the table. A warning or a failure has advice on what to change."""

    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    advice: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # the detail's measurements, for the JSON


@dataclass(frozen=True)
class Machine:
    """What one rank runs on. Sizes are in bytes."""

    rank: int
    host: str
    device: str  # such as "cuda:1"
    device_name: str
    memory: int  # the device's
    cores: int  # that this rank may run on
    shared_memory: int | None  # free; None where the system has no /dev/shm
    open_files: int | None  # None where there is no limit
    visible_gpus: int  # that torch could use in this rank
    unused_gpus: int  # that nvidia-smi lists, while the rank is on the CPU
    asked_for_cpu: bool
    versions: dict[str, str | None]  # None for what is not installed


@dataclass
class Report:
    """The machines and the findings so far. It is printed at the end, or when a check cannot go on."""

    machines: list[Machine] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no check has failed. Warnings do not count."""
        return all(finding.status != "failed" for finding in self.findings)


def name_ranks(ranks: Iterable[int]) -> str:
    """Format a set of ranks for a message, as in "rank 1" or "ranks 0, 8-15"."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    spans = []
    # Consecutive ranks are all equally far from their positions in the list.
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        span = [rank for _, rank in pairs]
        if len(span) == 1:
            spans.append(str(span[0]))
        else:
            spans.append(f"{span[0]}-{span[-1]}")
    return f"ranks {', '.join(spans)}"


def ranks_by_value(value_by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    """Group the ranks by their value, so that what many have in common is reported once."""
    ranks: dict[T, list[int]] = {}
    for rank, value in value_by_rank.items():
        ranks.setdefault(value, []).append(rank)
    return ranks
