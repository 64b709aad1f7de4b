"""Reads the report's data from a run's output folder."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.checkpoint.folder import METRICS, RunFolder
from ds_train.checkpoint.ledger import Ledger
from ds_train.config.recipe import flattened
from ds_train.data import bad_data
from ds_train.monitoring import liveness
from ds_train.monitoring.report.examples import Examples, read_examples
from ds_train.utils.log import warn_once
from ds_train.utils.redaction import masked, redacted
from ds_train.utils.text import read_json_objects

INTERVAL_MEAN = "{}_avg_interval"  # in metrics.jsonl: a stat's mean over the steps since the last record

_MAX_EXAMPLES = 20
_MAX_SETTING_LENGTH = 200  # a setting can be a whole token list


@dataclass(frozen=True)
class RunRecord:
    """All that the report shows about one run, read from its output folder."""

    label: str
    ledger: Ledger
    metrics: list[dict[str, Any]]  # the records of metrics.jsonl
    settings: dict[str, str]  # by dotted name
    left_out: Counter[str]  # by kind of reason
    left_out_examples: list[dict[str, Any]]
    examples: Examples
    is_unfinished: bool

    @classmethod
    def read(cls, folder: Path, label: str) -> "RunRecord":
        """Read a run's ledger, metrics, settings, skipped data and examples from its output folder."""
        run = RunFolder.existing(folder)

        # Each run has its own copies of the assets. Remove the folder, or their paths would show as differences.
        own_folder = f"{folder.resolve()}/"
        settings = {
            name: str(value)[:_MAX_SETTING_LENGTH].replace(own_folder, "")
            for name, value in flattened(redacted(run.recipe()))
        }

        left_out: Counter[str] = Counter()
        examples: list[dict[str, Any]] = []
        for row in _json_lines(folder / bad_data.FILE_NAME):
            left_out[_kind_of_reason(str(row.get("reason")))] += 1
            if len(examples) < _MAX_EXAMPLES:
                examples.append(masked(row))  # an earlier release may have written secrets

        metrics = [masked(row) if "set" in row else row for row in _json_lines(folder / METRICS)]
        last_step = max((row.get("step", 0) for row in metrics), default=0)
        if any(entry.step > last_step and entry.scores for entry in run.ledger.checkpoints):
            warn_once(f"{folder / METRICS} is missing or cut short, so the curves end early")

        is_unfinished = liveness.last_known(run).state != "finished"
        return cls(label, run.ledger, metrics, settings, left_out, examples, read_examples(folder), is_unfinished)

    def curve(self, kind: str, stat: str, set_name: str | None = None) -> list[tuple[int, float]]:
        """Return one stat's (step, value) points, using its mean over the logging interval where that was recorded.

        `kind` is "train", or "val" with the name of a validation set.
        """
        points = []
        for row in self.metrics:
            is_wanted = row.get("kind") == kind and row.get("set") == set_name
            value = row.get(INTERVAL_MEAN.format(stat), row.get(stat))  # earlier releases recorded no interval mean
            if is_wanted and value is not None:
                points.append((row["step"], value))
        return points

    @property
    def last_step(self) -> int:
        """The highest step in metrics.jsonl."""
        return max((row.get("step", 0) for row in self.metrics), default=0)

    @property
    def validation_sets(self) -> list[str]:
        """The names of the validation sets, in the order first validated."""
        names = [row["set"] for row in self.metrics if "set" in row]
        return list(dict.fromkeys(names))


def _kind_of_reason(reason: str) -> str:
    """Return why an utterance was skipped, without the details that follow a colon or a bracket.

    For example, "audio is too short (0.050 s, ...): a.wav" becomes "audio is too short".
    """
    before_colon = reason.split(":")[0]
    return redacted(before_colon.split(" (")[0])


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the complete records of a JSON lines file, or nothing if it does not exist."""
    if path.is_file():
        yield from read_json_objects(path)
