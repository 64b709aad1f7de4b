"""What an output folder says about its run."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import METRICS, RunFolder
from ds_train.checkpoint.ledger import Ledger
from ds_train.data import bad_data

_EXAMPLES = 20


@dataclass(frozen=True)
class RunRecord:
    label: str
    ledger: Ledger
    metrics: list[dict[str, Any]]
    settings: dict[str, str]
    left_out: Counter[str]  # by kind of reason
    left_out_examples: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, label: str) -> "RunRecord":
        run = RunFolder.existing(folder)
        # Each run names its own copies of the assets, which is no difference in settings.
        settings = {name: value.replace(f"{folder.resolve()}/", "") for name, value in _flattened(run.recipe())}
        reasons: Counter[str] = Counter()
        examples: list[dict[str, Any]] = []
        for row in _json_lines(folder / bad_data.FILE_NAME):
            reasons[str(row.get("reason")).split(":")[0].split(" (")[0]] += 1
            examples += [row] if len(examples) < _EXAMPLES else []
        return cls(label, run.ledger, list(_json_lines(folder / METRICS)), settings, reasons, examples)

    def curve(self, kind: str, stat: str, set_name: str | None = None) -> list[tuple[int, float]]:
        rows = (row for row in self.metrics if row.get("kind") == kind and row.get("set") == set_name)
        return [(row["step"], row[stat]) for row in rows if row.get(stat) is not None]

    @property
    def validation_sets(self) -> list[str]:
        return list(dict.fromkeys(row["set"] for row in self.metrics if "set" in row))


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):  # a run that is writing, or was killed, leaves half a line
                yield json.loads(line)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)[:200]
