"""ledger.json: what an output folder holds, and how its checkpoints rank. Pure logic, no files."""

import json
import math
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, ValidationError

from ds_train.errors import UserError

FORMAT_VERSION = 1
KEPT_RESUME_POINTS = 2
SHARDS = "ds_state"

Scores = dict[str, dict[str, float | None]]  # validation set -> stat -> value. The first set ranks.


def finite_scores(stats_by_set: Mapping[str, Mapping[str, float]]) -> Scores:
    return {
        name: {stat: value if math.isfinite(value) else None for stat, value in stats.items()}
        for name, stats in stats_by_set.items()
    }


def first_set(scores: Scores) -> dict[str, float | None]:
    return next(iter(scores.values()), {})


def badness(scores: Scores, metric: str) -> float:
    """Lower is better. A missing score is the worst."""
    value = first_set(scores).get(metric)
    return math.inf if value is None else -value if metric == "acc" else value


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Checkpoint(Record):
    """A `model.pt.ep*` file."""

    name: str
    step: int
    scores: Scores = {}


class ResumePoint(Record):
    """A folder of shards under `ds_state/`."""

    tag: str
    step: int
    files: dict[str, int]  # name -> size


class Average(Record):
    name: str
    sources: tuple[str, ...]
    scores: Scores = {}


class Ledger(Record):
    format_version: int = FORMAT_VERSION
    commit: int = 0
    resume: tuple[ResumePoint, ...] = ()  # newest first
    checkpoints: tuple[Checkpoint, ...] = ()  # in the order saved
    ranked_by: str = "loss"
    scored_on: str = ""  # a fingerprint of the validation set that ranks
    start_scores: Scores = {}
    average: Average | None = None
    assets: tuple[str, ...] = ()
    leaves_out_frozen: bool = False  # weight files lack frozen tensors, which the shards have
    discard: tuple[str, ...] = ()  # what this commit prunes

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Ledger":
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise UserError(f"{where} has format version {values['format_version']}; upgrade ds-train to open it")
            return cls(**values)
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise UserError(
                f"{where} is damaged. To carry on, choose a new output_dir and set train_conf.resume to the newest "
                "folder under the old one's ds_state/."
            ) from error

    def ranking(self) -> list[Checkpoint]:
        """Best first. Of equals, the newer wins."""
        return sorted(self.checkpoints, key=lambda entry: (badness(entry.scores, self.ranked_by), -entry.step))

    @property
    def best(self) -> Checkpoint | None:
        return next(iter(self.ranking()), None)

    def choose(self, count: int, by: str = "best") -> tuple[str, ...]:
        """The files to average. One that could not be scored is used only if none could."""
        entries = self.ranking() if by == "best" else list(reversed(self.checkpoints))
        scored = [entry for entry in entries if badness(entry.scores, self.ranked_by) < math.inf]
        return tuple(entry.name for entry in (scored if by == "best" and scored else entries)[:count])

    def with_checkpoint(self, new: Checkpoint, metric: str, keep: int, scored_on: str) -> "Ledger":
        """Keeps the best `keep`, and the newest. Scores on another validation set leave the ranking."""
        earlier = [entry for entry in self.checkpoints if entry.name != new.name and scored_on == self.scored_on]
        ledger = self.updated(checkpoints=(*earlier, new), ranked_by=metric, scored_on=scored_on, average=None)
        pruned = [entry.name for entry in ledger.ranking()[keep:] if keep > 0 and entry is not new]
        kept = tuple(entry for entry in ledger.checkpoints if entry.name not in pruned)
        return ledger.updated(checkpoints=kept, discard=(*self.discard, *pruned))

    def with_resume_point(self, new: ResumePoint) -> "Ledger":
        return self.updated(resume=(new, *self.resume)).with_resume_points(0, KEPT_RESUME_POINTS)

    def with_resume_points(self, first: int, last: int | None = None) -> "Ledger":
        """Prunes the resume points outside that range."""
        kept = self.resume[first:last]
        pruned = [f"{SHARDS}/{point.tag}" for point in self.resume if point not in kept]
        return self.updated(resume=kept, discard=(*self.discard, *pruned))

    def updated(self, **changes: object) -> "Ledger":
        return self.model_copy(update=changes)
