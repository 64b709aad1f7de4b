"""The contents of ledger.json: which files an output folder holds, and how its checkpoints rank.

This module reads and writes no files. Runs store the field names, so renaming a field needs a migration.
"""

import json
import math
from collections.abc import Mapping
from itertools import islice

from pydantic import BaseModel, ConfigDict, ValidationError

from ds_train.metrics import stats
from ds_train.utils.errors import UserError

FORMAT_VERSION = 1
KEPT_RESUME_POINTS = 2
SHARDS = "ds_state"

Scores = dict[str, dict[str, float | None]]  # validation set -> stat -> value. Ranking uses the first set.


class DamagedLedger(UserError):
    """A folder's ledger cannot be read."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)  # pickle needs the arguments to send the error to other ranks

    def __str__(self) -> str:
        where, problem = self.args
        return (
            f"{where} is {problem}. To continue, choose a new output_dir and set train_conf.resume to the newest "
            f"folder under the old one's {SHARDS}/."
        )


def finite_scores(stats_by_set: Mapping[str, Mapping[str, float]]) -> Scores:
    """Return the stats with None in place of NaN and infinity, which JSON cannot hold."""
    scores: Scores = {}
    for set_name, values in stats_by_set.items():
        scores[set_name] = {}
        for stat, value in values.items():
            if math.isfinite(value):
                scores[set_name][stat] = value
            else:
                scores[set_name][stat] = None
    return scores


def first_set(scores: Scores) -> dict[str, float | None]:
    """Return the stats of the first validation set, which ranks the checkpoints, or {} if nothing was scored."""
    return next(iter(scores.values()), {})


def is_same_decoding(one: str, other: str) -> bool:
    """Return whether two fingerprints of decoding settings match. An empty one (no decoding) matches any."""
    return not (one and other) or one == other


class Record(BaseModel):
    """The base of the ledger and its entries. They are frozen, so a change always makes a new ledger."""

    model_config = ConfigDict(frozen=True)


class Checkpoint(Record):
    """The ledger's entry for a `model.pt.ep*` file: weights that can be ranked and averaged."""

    name: str
    step: int
    scores: Scores = {}
    is_lost: bool = False  # its file was deleted or damaged


class ResumePoint(Record):
    """The ledger's entry for a folder of shards under `ds_state/`, from which a run can resume."""

    tag: str
    step: int
    files: dict[str, int]  # name -> size


class Average(Record):
    """The ledger's entry for a `model.pt.avg*` file, with the checkpoints that it is the mean of."""

    name: str
    sources: tuple[str, ...]
    scores: Scores = {}
    skipped: tuple[str, ...] = ()  # chosen too, but missing or damaged


class BlendCandidate(Record):
    """One mix of the starting and the tuned weights, with its scores."""

    share: float  # the fraction of the tuned weights; the rest is the starting weights
    scores: Scores


class Blend(Record):
    """The ledger's entry for `model.pt.blend`, with all the blends that it was chosen from."""

    name: str
    source: str  # the file of tuned weights
    share: float
    trials: tuple[BlendCandidate, ...]  # all candidates, from the starting weights to the tuned ones
    metric: str  # the error rate by which it was chosen
    limit: float  # `max_forgetting`
    fingerprint: str  # of the source and the validation sets

    @property
    def scores(self) -> Scores:
        """The scores of the chosen candidate."""
        return next(candidate.scores for candidate in self.trials if candidate.share == self.share)


class Provenance(Record):
    """A run's base model and training data. It holds no path, because it goes into an export's README."""

    base: str | None = None  # a hub name, or the name of a folder or a file; None for random weights
    base_window_seconds: float | None = None  # the longest audio that the base model accepts, if it is a folder
    base_license: str | None = None  # as its model card states it
    languages: tuple[str, ...] = ()  # the codes of those that the recipe or the training lines state
    utterances: int = 0
    hours: float = 0.0
    longest_seconds: float = 0.0
    sets_without_spaces: tuple[str, ...] = ()  # validation sets in scripts without spaces, judged by CER


class TensorSketch(Record):
    """A summary by which to recognise a tensor: its size, its root mean square, and a few of its values."""

    size: int
    rms: float
    samples: tuple[float, ...]


class StartRecord(Record):
    """Identifies the weights that a run started from."""

    name: str = ""  # `init_param` or `model`, as the user gave it
    fingerprint: str | None = None  # empty for random weights, and None where it is not known
    is_missing: bool = False  # the weights were named, but could not be read
    paths: tuple[str, ...] = ()  # every file or folder in which these weights have been found
    resumed_from: str = ""  # `train_conf.resume`, if that named a checkpoint outside the output folder
    sketches: dict[str, TensorSketch] = {}  # of the largest tensors of a model that was passed to `ds_train.train`
    difference: str = ""  # for a resumed run: how such a model's weights differ from those sketched at first


class SettingsRecord(Record):
    """The settings that the newest checkpoint was trained with, except those that may change freely on resume."""

    values: dict[str, str] = {}  # as JSON, by dotted name
    given: tuple[str, ...] = ()  # the names that the user set; the other values are defaults
    files: dict[str, str] = {}  # for each value that is a path, a fingerprint of what it holds
    start: StartRecord = StartRecord()
    training_data: str = ""  # a fingerprint of the utterances, in any order
    batches_per_step: int = 0


class LibraryCopy(Record):
    """Records which weight file the copy in the model library's format, such as model.safetensors, was made from."""

    name: str
    version: str  # changes when a file of that name gets other weights


class Ledger(Record):
    """The contents of ledger.json. Each save builds the next ledger from this one, and `RunFolder` commits it."""

    format_version: int = FORMAT_VERSION
    commit: int = 0  # how many commits the folder has had
    resume: tuple[ResumePoint, ...] = ()  # newest first
    checkpoints: tuple[Checkpoint, ...] = ()  # in the order saved
    ranked_by: str = stats.LOSS.name
    higher_is_better: bool = False  # applies only if `ranked_by` is a custom stat
    scored_on: str = ""  # a fingerprint of the first validation set
    decoded_as: str = ""  # a fingerprint of how that set was decoded; empty if it was not
    other_sets: str = ""  # a fingerprint of the other validation sets
    start_scores: Scores = {}  # of the weights that the run started from
    loss_to_start: str | None = None  # the last `regression_from_start`, kept if the start cannot be rescored
    settings: SettingsRecord | None = None  # None if an earlier release wrote the ledger
    library_copy: LibraryCopy | None = None  # None while that copy, if there is one, has the newest weights
    provenance: Provenance | None = None  # None for a run without a recipe, or from an early release
    average: Average | None = None
    blend: Blend | None = None
    assets: tuple[str, ...] = ()  # the files that go with the weights, such as the recipe
    asset_sizes: dict[str, int] = {}
    leaves_out_frozen: bool = False  # weight files lack frozen tensors, which the shards have
    auto_batch_size: dict[str, int] = {}  # this field and the next two are copied from the newest resume point
    batches_split: int = 0
    fast_by_default: bool = False
    discard: tuple[str, ...] = ()  # the files that this commit deletes

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Ledger":
        """Parse the bytes of a ledger.json, or raise DamagedLedger. `where` names the file in errors."""
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise UserError(f"{where} has format version {values['format_version']}; upgrade ds-train to open it")
            return cls(**values | {"commit": values["commit"], "resume": values["resume"]})  # both are required
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise DamagedLedger(where, "damaged") from error

    def with_provenance(self, provenance: Provenance | None) -> "Ledger":
        """Return a copy with this provenance. A resumed run may have new data, but keeps its base model."""
        if provenance and self.provenance:
            about_base = self.provenance.model_dump(include={"base", "base_window_seconds", "base_license"})
            provenance = provenance.model_copy(update=about_base)
        return self.updated(provenance=provenance)

    def with_settings(self, settings: SettingsRecord | None) -> "Ledger":
        """Return a copy that records these settings, or this ledger if they are None.

        If the ledger already has a fingerprint of the starting weights, `settings.start` does not replace the stored
        `start`: only its paths are added.
        """
        if settings is None:
            return self
        if self.settings and self.settings.start.fingerprint is not None:
            paths = tuple(dict.fromkeys([*self.settings.start.paths, *settings.start.paths]))
            settings = settings.model_copy(update={"start": self.settings.start.model_copy(update={"paths": paths})})
        return self.updated(settings=settings)

    def with_other_sets(self, fingerprint: str) -> "Ledger":
        """Return a copy without the scores on the validation sets after the first, if those sets have changed.

        The average and the blend also leave the ledger, but their files stay.
        """
        if not (self.other_sets and fingerprint) or fingerprint == self.other_sets:
            return self

        def on_first_set(scores: Scores) -> Scores:
            return dict(islice(scores.items(), 1))

        return self.updated(
            checkpoints=tuple(
                each.model_copy(update={"scores": on_first_set(each.scores)}) for each in self.checkpoints
            ),
            start_scores=on_first_set(self.start_scores),
            other_sets=fingerprint,
            average=None,
            blend=None,
        )

    def is_scored_as(self, scored_on: str, decoded_as: str) -> bool:
        """Return whether the ledger's scores come from the validation set and decoding with these fingerprints."""
        return scored_on == self.scored_on and is_same_decoding(decoded_as, self.decoded_as)

    def badness(self, scores: Scores, stat: str | None = None) -> float:
        """Return a stat's value on the first validation set, negated if necessary so that lower is better.

        The default stat is `ranked_by`. A missing value counts as infinity.
        """
        stat = stat or self.ranked_by
        value = first_set(scores).get(stat)
        if value is None:
            return math.inf
        return -value if stats.metric(stat, higher_is_better=self.higher_is_better).higher_is_better else value

    def rank_key(self, scores: Scores) -> tuple[float, float]:
        """Return a sort key that puts better scores first.

        Scores with fewer non-finite batches come first, since leaving such batches out can lower the mean.
        """
        if self.badness(scores) == math.inf:
            return math.inf, math.inf
        return first_set(scores).get(stats.NON_FINITE_BATCHES) or 0, self.badness(scores)

    def ranking(self) -> list[Checkpoint]:
        """Return the checkpoints, best first, without the lost ones. In a tie, the newer comes first."""
        return [entry for entry in self._ranking_with_lost() if not entry.is_lost]

    def _ranking_with_lost(self) -> list[Checkpoint]:
        """Return the checkpoints, best first, including the lost ones."""
        return sorted(self.checkpoints, key=lambda entry: (*self.rank_key(entry.scores), -entry.step))

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint that is not lost, or None."""
        ranking = self.ranking()
        if not ranking:
            return None
        return ranking[0]

    def choose(self, count: int, by: str = "best") -> tuple[str, ...]:
        """Return the names of the best or the last `count` checkpoints, for averaging.

        The names may include lost checkpoints: others take their places only if all the chosen ones are lost. For
        "best", checkpoints without a score are used only if none has one.
        """
        if by == "best":
            ranking = self._ranking_with_lost()
            scored = [entry for entry in ranking if self.badness(entry.scores) < math.inf]
            # Checkpoints without a score are used only if none has one.
            candidates = scored or ranking
        else:
            candidates = list(reversed(self.checkpoints))
        if all(entry.is_lost for entry in candidates[:count]):
            candidates = [entry for entry in candidates if not entry.is_lost] or candidates
        return tuple(entry.name for entry in candidates[:count])

    def with_checkpoint(
        self, new: Checkpoint, metric: str, keep: int, scored_on: str, decoded_as: str = ""
    ) -> "Ledger":
        """Return a copy of the ledger with a new checkpoint, ranked by `metric`, and without the average and the blend.

        Older checkpoints below the best `keep` are marked for deletion, unless they were scored without `metric`. A
        `keep` of 0 or less marks none. If the validation set or its decoding has changed (`scored_on`, `decoded_as`),
        all older checkpoints leave the ledger, but their files stay.
        """
        # Scores from another validation set cannot be compared with the new one, so they leave the ranking.
        earlier = []
        if self.is_scored_as(scored_on, decoded_as):
            earlier = [entry for entry in self.checkpoints if entry.name != new.name]
            decoded_as = decoded_as or self.decoded_as
        ledger = self.updated(checkpoints=(*earlier, new), ranked_by=metric, scored_on=scored_on, decoded_as=decoded_as)
        ledger = ledger.updated(average=None, library_copy=None, loss_to_start=None).without_blend()

        # Keep checkpoints from before this metric was measured. They are scored at the end of the run.
        unmeasured = [entry for entry in earlier if entry.scores and metric not in first_set(entry.scores)]
        pruned = [entry.name for entry in ledger.below_the_best(keep) if entry is not new and entry not in unmeasured]
        kept = tuple(entry for entry in ledger.checkpoints if entry.name not in pruned)
        return ledger.updated(checkpoints=kept, discard=(*ledger.discard, *pruned))

    def without_blend(self) -> "Ledger":
        """Return a copy without the blend, and with the blend's file marked for deletion."""
        if self.blend is None:
            return self
        return self.updated(blend=None, discard=(*self.discard, self.blend.name))

    def below_the_best(self, count: int) -> list[Checkpoint]:
        """Return the checkpoints that rank below the best `count` intact ones, or none if `count` is 0 or less.

        Lost checkpoints are included, because they may have left a damaged file to delete.
        """
        intact = self.ranking()
        if not 0 < count <= len(intact):
            return []
        ranking = self._ranking_with_lost()
        return ranking[ranking.index(intact[count - 1]) + 1 :]

    def with_resume_point(self, new: ResumePoint) -> "Ledger":
        """Return a copy with a new resume point, discarding all but the newest `KEPT_RESUME_POINTS`."""
        ledger = self.updated(resume=(new, *self.resume))
        return ledger.with_resume_points(0, KEPT_RESUME_POINTS)

    def with_resume_points(self, first: int, last: int | None = None) -> "Ledger":
        """Return a copy that keeps `resume[first:last]`, and marks the other resume points for deletion."""
        kept = self.resume[first:last]
        pruned = [f"{SHARDS}/{point.tag}" for point in self.resume if point not in kept]
        return self.updated(resume=kept, discard=(*self.discard, *pruned))

    def updated(self, **changes: object) -> "Ledger":
        """Return a copy with these fields replaced."""
        return self.model_copy(update=changes)
