"""ledger.json: what an output folder holds, and how its checkpoints rank. Pure logic, no files."""

import json
import math
from collections.abc import Mapping
from itertools import islice

from pydantic import BaseModel, ConfigDict, ValidationError

from ds_train.metrics import stats
from ds_train.metrics.stats import NON_FINITE_BATCHES
from ds_train.utils.errors import UserError

FORMAT_VERSION = 1
KEPT_RESUME_POINTS = 2
SHARDS = "ds_state"

Scores = dict[str, dict[str, float | None]]  # validation set -> stat -> value. The first set ranks.


class DamagedLedger(UserError):
    """A folder's ledger cannot be read."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)  # as pickle needs them, to send the error to other ranks

    def __str__(self) -> str:
        where, problem = self.args
        return (
            f"{where} is {problem}. To carry on, choose a new output_dir and set train_conf.resume to the newest "
            f"folder under the old one's {SHARDS}/."
        )


def finite_scores(stats_by_set: Mapping[str, Mapping[str, float]]) -> Scores:
    """The stats with None for NaN and infinity, which JSON cannot hold."""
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
    """The stats of the validation set that ranks. Empty if nothing was scored."""
    return next(iter(scores.values()), {})


def is_decoded_alike(one: str, other: str) -> bool:
    """Compare two fingerprints of decoding. An empty one, of a run that did not decode, agrees with any."""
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
    """The ledger's entry for a folder of shards under `ds_state/`, from which a run can carry on."""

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
    """A blend that was scored."""

    share: float  # of the tuned weights; the rest is of those that the run started from
    scores: Scores


class Blend(Record):
    """The ledger's entry for `model.pt.blend`, with all the blends that it was chosen from."""

    name: str
    source: str  # the file of tuned weights
    share: float
    trials: tuple[BlendCandidate, ...]  # from the start to the tuned weights
    metric: str  # the error rate by which it was chosen
    limit: float  # `max_forgetting`
    fingerprint: str  # of the source and the validation sets

    @property
    def scores(self) -> Scores:
        return next(trial.scores for trial in self.trials if trial.share == self.share)


class Provenance(Record):
    """What a run started from and was trained on. An export's README says it, so it holds no path."""

    base: str | None = None  # a hub name, or the name of a folder or a file; None for random weights
    base_window_seconds: float | None = None  # the longest piece of audio that a base in a model folder takes
    utterances: int = 0
    hours: float = 0.0
    longest_seconds: float = 0.0
    sets_without_spaces: tuple[str, ...] = ()  # the validation sets in such scripts, which CER has to judge


class TensorSketch(Record):
    """Enough of a tensor to recognise it: its number of values, their root mean square, and a few of them."""

    size: int
    rms: float
    samples: tuple[float, ...]


class StartRecord(Record):
    """The weights that a run started from."""

    name: str = ""  # `init_param` or `model`, as the user gave it
    fingerprint: str | None = None  # empty for random weights, and None where it is not known
    is_missing: bool = False  # they were named, and could not be read
    paths: tuple[str, ...] = ()  # every file or folder in which they have been seen
    resumed_from: str = ""  # `train_conf.resume`, if that named a checkpoint outside the output folder
    sketches: dict[str, TensorSketch] = {}  # of the largest tensors of a model that was passed to `ds_train.train`
    random_state: str = ""  # a fingerprint of torch's generator at that call


class SettingsRecord(Record):
    """The settings that the newest checkpoint was trained with, apart from the free ones."""

    values: dict[str, str] = {}  # as JSON, by dotted name
    given: tuple[str, ...] = ()  # the names that the user set; the other values are defaults
    files: dict[str, str] = {}  # for each value that is a path, a fingerprint of what it holds
    start: StartRecord = StartRecord()
    training_data: str = ""  # a fingerprint of the utterances, in any order
    batches_per_step: int = 0


class LibraryCopy(Record):
    """Says which weight file the copy in the model library's format, such as model.safetensors, was made from."""

    name: str
    version: str  # changes when a file of that name gets other weights


class Ledger(Record):
    """The contents of ledger.json. Each save builds the next ledger from this one, and `RunFolder` commits it."""

    format_version: int = FORMAT_VERSION
    commit: int = 0  # how many commits the folder has had
    resume: tuple[ResumePoint, ...] = ()  # newest first
    checkpoints: tuple[Checkpoint, ...] = ()  # in the order saved
    ranked_by: str = "loss"
    higher_is_better: bool = False  # where a stat of the model's own ranks
    scored_on: str = ""  # a fingerprint of the validation set that ranks
    decoded_as: str = ""  # and of how it was decoded, if it was
    other_sets: str = ""  # and of the other validation sets
    start_scores: Scores = {}  # of the weights that the run started from
    loss_to_start: str | None = None  # how the run was worse than its start, once that can no longer be scored
    settings: SettingsRecord | None = None  # None if an earlier release wrote the ledger
    library_copy: LibraryCopy | None = None  # None while that copy, if there is one, has the newest weights
    provenance: Provenance | None = None  # for the run of a recipe, unless an early release wrote it
    average: Average | None = None
    blend: Blend | None = None
    assets: tuple[str, ...] = ()  # the files that go with the weights, such as the recipe
    asset_sizes: dict[str, int] = {}
    leaves_out_frozen: bool = False  # weight files lack frozen tensors, which the shards have
    auto_batch_size: dict[str, int] = {}  # these two are copies from the newest resume point's state
    batches_split: int = 0
    discard: tuple[str, ...] = ()  # what this commit prunes

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Ledger":
        """Read the bytes of a ledger.json. `where` names the file in errors."""
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise UserError(f"{where} has format version {values['format_version']}; upgrade ds-train to open it")
            return cls(**values | {"commit": values["commit"], "resume": values["resume"]})  # these must be there
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise DamagedLedger(where, "damaged") from error

    def with_provenance(self, provenance: Provenance | None) -> "Ledger":
        """A resumed run may have other data, but it keeps the base that it began with."""
        if provenance and self.provenance:
            about_base = self.provenance.model_dump(include={"base", "base_window_seconds"})
            provenance = provenance.model_copy(update=about_base)
        return self.updated(provenance=provenance)

    def with_settings(self, settings: SettingsRecord | None) -> "Ledger":
        """Record the settings of the newest steps. A run keeps the start that it began with."""
        if settings is None:
            return self
        if self.settings and self.settings.start.fingerprint is not None:
            paths = tuple(dict.fromkeys([*self.settings.start.paths, *settings.start.paths]))
            settings = settings.model_copy(update={"start": self.settings.start.model_copy(update={"paths": paths})})
        return self.updated(settings=settings)

    def with_other_sets(self, fingerprint: str) -> "Ledger":
        """Forget the scores on the sets after the first, if those have been changed. The files stay."""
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
        """Whether scores on that set, decoded in that way, can be compared with the ledger's."""
        return scored_on == self.scored_on and is_decoded_alike(decoded_as, self.decoded_as)

    def badness(self, scores: Scores, stat: str | None = None) -> float:
        """Return a stat on the first set, by default the one that ranks, with a sign that makes lower better."""
        stat = stat or self.ranked_by
        value = first_set(scores).get(stat)
        if value is None:
            return math.inf
        return -value if stats.metric(stat, higher_is_better=self.higher_is_better).higher_is_better else value

    def rank_key(self, scores: Scores) -> tuple[float, float]:
        """Order scores, best first. A mean over fewer batches, because some were not finite, does not win by that."""
        if self.badness(scores) == math.inf:
            return math.inf, math.inf
        return first_set(scores).get(NON_FINITE_BATCHES) or 0, self.badness(scores)

    def ranking(self) -> list[Checkpoint]:
        """Best first, without those that are lost. Of equals, the newer wins."""
        return [entry for entry in self._ranking_of_all() if not entry.is_lost]

    def _ranking_of_all(self) -> list[Checkpoint]:
        return sorted(self.checkpoints, key=lambda entry: (*self.rank_key(entry.scores), -entry.step))

    @property
    def best(self) -> Checkpoint | None:
        ranking = self.ranking()
        if not ranking:
            return None
        return ranking[0]

    def choose(self, count: int, by: str = "best") -> tuple[str, ...]:
        """The names of the best or the last `count` checkpoints, to average.

        A worse one does not take the place of one that is lost, unless all of them are.
        """
        if by == "best":
            ranking = self._ranking_of_all()
            scored = [entry for entry in ranking if self.badness(entry.scores) < math.inf]
            # One that could not be scored is used only if none could.
            candidates = scored or ranking
        else:
            candidates = list(reversed(self.checkpoints))
        if all(entry.is_lost for entry in candidates[:count]):
            candidates = [entry for entry in candidates if not entry.is_lost] or candidates
        return tuple(entry.name for entry in candidates[:count])

    def with_checkpoint(
        self, new: Checkpoint, metric: str, keep: int, scored_on: str, decoded_as: str = ""
    ) -> "Ledger":
        """Add a checkpoint, and prune all but it and the best `keep`. A `keep` of 0 or less prunes none."""
        # Scores on other utterances cannot be compared with the new one, so they leave the ranking.
        earlier = []
        if self.is_scored_as(scored_on, decoded_as):
            earlier = [entry for entry in self.checkpoints if entry.name != new.name]
            decoded_as = decoded_as or self.decoded_as
        ledger = self.updated(checkpoints=(*earlier, new), ranked_by=metric, scored_on=scored_on, decoded_as=decoded_as)
        ledger = ledger.updated(average=None, library_copy=None, loss_to_start=None).without_blend()

        # One that was saved before this metric was measured is not known to be worse. The run's end scores it.
        unmeasured = [entry for entry in earlier if entry.scores and metric not in first_set(entry.scores)]
        pruned = [entry.name for entry in ledger.below_the_best(keep) if entry is not new and entry not in unmeasured]
        kept = tuple(entry for entry in ledger.checkpoints if entry.name not in pruned)
        return ledger.updated(checkpoints=kept, discard=(*ledger.discard, *pruned))

    def without_blend(self) -> "Ledger":
        if self.blend is None:
            return self
        return self.updated(blend=None, discard=(*self.discard, self.blend.name))

    def below_the_best(self, count: int) -> list[Checkpoint]:
        """Those that rank below `count` whole ones. Lost ones are among them, since they may have left a file."""
        whole = self.ranking()
        if not 0 < count <= len(whole):
            return []
        ranking = self._ranking_of_all()
        return ranking[ranking.index(whole[count - 1]) + 1 :]

    def with_resume_point(self, new: ResumePoint) -> "Ledger":
        """Add a resume point, and prune all but the newest `KEPT_RESUME_POINTS`."""
        ledger = self.updated(resume=(new, *self.resume))
        return ledger.with_resume_points(0, KEPT_RESUME_POINTS)

    def with_resume_points(self, first: int, last: int | None = None) -> "Ledger":
        """Keep `resume[first:last]`, and prune the other resume points."""
        kept = self.resume[first:last]
        pruned = [f"{SHARDS}/{point.tag}" for point in self.resume if point not in kept]
        return self.updated(resume=kept, discard=(*self.discard, *pruned))

    def updated(self, **changes: object) -> "Ledger":
        """A copy with these fields replaced."""
        return self.model_copy(update=changes)
