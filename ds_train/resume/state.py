"""The state that a run saves besides its tensors.

Checkpoints store these field names, so renaming needs a migration.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from ds_train.checkpoint.ledger import Scores
from ds_train.config.settings import TrainSettings
from ds_train.data.batches import StepBatches
from ds_train.hooks.events import Progress
from ds_train.metrics.totals import Totals


@dataclass(frozen=True)
class PendingWork:
    """The work that is due after the latest step. If a signal stops the run first, the resumed run begins with it."""

    validation: bool = False
    save: bool = False
    slice_end: bool = False
    epoch_end: bool = False


@dataclass(frozen=True)
class Plateau:
    """How long the validation score has not improved, for early stopping. Lower values are better."""

    metric: str = "loss"
    best: float | None = None
    epochs: int = 0  # since the best

    def after_epoch(self, metric: str, value: float | None) -> "Plateau":
        """Return the plateau after an epoch that ended with this score, of which lower is better.

        A score of None counts as no improvement. A new metric discards the best score so far.
        """
        best = self.best
        if metric != self.metric:
            best = None
        if value is not None and (best is None or value < best):
            return Plateau(metric, best=value, epochs=0)
        return Plateau(metric, best, self.epochs + 1)


@dataclass(frozen=True)
class Fingerprints:
    """Hashes with which a resumed run detects what has changed. A hash that is not known is empty."""

    plan: str = ""  # the training data, the batching and the seed
    validation: str = ""  # the set that ranks checkpoints
    vocabulary: str = ""
    decoding: str = ""  # which utterances of that set are decoded, and how they are decoded and scored
    other_sets: str = ""  # the validation sets after the first


@dataclass
class RunState:
    """The loop's state. It is the same on every rank, and every checkpoint holds it."""

    progress: Progress = field(default_factory=Progress)
    due: PendingWork = field(default_factory=PendingWork)
    slice_totals: Totals = field(default_factory=Totals)
    epoch_totals: Totals = field(default_factory=Totals)
    plateau: Plateau = field(default_factory=Plateau)
    start_scores: Scores = field(default_factory=dict)  # of the trained weights that the run started from
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    hooks: dict[str, dict[str, Any]] = field(default_factory=dict)
    auto_batch_size: dict[str, int] = field(default_factory=dict)  # the result of `auto`, by `batch_type`
    batches_split: int = 0  # how many ran out of memory and were run again in halves
    fast_by_default: bool = False  # whether the run began with a release in which faster layers are the default

    def as_plain_values(self) -> dict[str, Any]:
        """Return the state as a dict to store in a checkpoint.

        Its values are JSON types, except the hooks' states, which may hold tensors.
        """
        return _ADAPTER.dump_python(self, mode="json", exclude={"hooks"}) | {"hooks": self.hooks}

    @classmethod
    def from_plain_values(cls, values: dict[str, Any]) -> "RunState":
        """Rebuild the state from the result of `as_plain_values`."""
        return _ADAPTER.validate_python(values)

    def record_step(self, step: StepBatches, totals: Totals, settings: TrainSettings) -> None:
        """Advance the position past a finished step, add its totals, and note whether to validate or save next."""
        position = step.position
        batches_in_epoch = self.progress.step_in_epoch + len(step.batches)
        self.progress = Progress(
            epoch=position.epoch,
            data_slice=position.data_slice,
            batches_done=position.first_batch + position.batch_count,
            step_in_epoch=batches_in_epoch,
            step=self.progress.step + 1,
        )
        self.slice_totals += totals
        self.epoch_totals += totals

        is_an_end = position.ends_epoch or settings.is_last_step(self.progress.step)
        save = is_an_end or self.reached_interval(settings.save_checkpoint_interval, step)
        # A checkpoint without a score could be neither ranked nor pruned.
        validation = save or self.reached_interval(settings.validate_interval, step)
        self.due = PendingWork(validation, save, position.ends_slice, position.ends_epoch)

    def reached_interval(self, interval: int, step: StepBatches) -> bool:
        """Return whether the step that was just recorded reached or passed a multiple of `interval` batches.

        Batches are counted from the epoch's start. An interval of 0 is never reached.
        """
        return interval > 0 and self.progress.step_in_epoch % interval < len(step.batches)

    def end_slice(self) -> None:
        """Move to the start of the next data slice, and reset the slice's totals."""
        self.progress = replace(self.progress, data_slice=self.progress.data_slice + 1, batches_done=0)
        self.slice_totals = Totals()

    def end_epoch(self) -> None:
        """Move to the start of the next epoch, and reset the totals."""
        self.progress = Progress(epoch=self.progress.epoch + 1, step=self.progress.step)
        self.slice_totals = Totals()
        self.epoch_totals = Totals()

    def has_steps_left(self, settings: TrainSettings) -> bool:
        """Return whether the run is below `max_epoch` and `max_steps`.

        Unlike `limit_reached`, ignore early stopping.
        """
        return self.progress.epoch < settings.epoch_limit and not settings.is_last_step(self.progress.step)

    def limit_reached(self, settings: TrainSettings) -> str | None:
        """Return the name of the `train_conf` setting that has ended the run, or None if it has not ended."""
        if settings.is_last_step(self.progress.step):
            return "max_steps"
        if self.progress.epoch >= settings.epoch_limit:
            return "max_epoch"
        return "early_stopping_patience" if self.has_plateaued(settings) else None

    def has_plateaued(self, settings: TrainSettings) -> bool:
        """Return whether early stopping is on and the score has not improved for its number of epochs."""
        return 0 < settings.early_stopping_patience <= self.plateau.epochs


_ADAPTER = TypeAdapter(RunState)
