"""What a run must remember beside its tensors, and when things fall due."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from ds_train.checkpoint.ledger import Scores
from ds_train.config.settings import TrainSettings
from ds_train.data.batches import Window
from ds_train.hooks.events import Progress
from ds_train.metrics.totals import Totals


@dataclass(frozen=True)
class Due:
    """What follows a step. A signal saves before it is done, and the resumed run does it first."""

    validation: bool = False
    save: bool = False
    slice_end: bool = False
    epoch_end: bool = False


@dataclass(frozen=True)
class Plateau:
    """For early stopping."""

    metric: str = "loss"
    best: float | None = None
    epochs: int = 0  # since the best

    def after(self, metric: str, value: float | None) -> "Plateau":
        best = self.best if metric == self.metric else None
        if value is not None and (best is None or value < best):
            return Plateau(metric, value)
        return Plateau(metric, best, self.epochs + 1)


@dataclass(frozen=True)
class Fingerprints:
    """Of what gives the saved state its meaning. Empty where it is not known."""

    plan: str = ""
    validation: str = ""
    vocabulary: str = ""


@dataclass
class RunState:
    progress: Progress = field(default_factory=Progress)
    due: Due = field(default_factory=Due)
    slice_totals: Totals = field(default_factory=Totals)
    epoch_totals: Totals = field(default_factory=Totals)
    plateau: Plateau = field(default_factory=Plateau)
    start_scores: Scores = field(default_factory=dict)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    hooks: dict[str, dict[str, Any]] = field(default_factory=dict)

    def as_plain_values(self) -> dict[str, Any]:
        return _ADAPTER.dump_python(self, mode="json")

    @classmethod
    def from_plain_values(cls, values: dict[str, Any]) -> "RunState":
        return _ADAPTER.validate_python(values)

    def take_step(self, window: Window, totals: Totals, settings: TrainSettings) -> None:
        span, before = window.span, self.progress
        self.progress = Progress(
            span.epoch,
            span.data_slice,
            span.first + span.size,
            before.step_in_epoch + len(window.batches),
            before.step + 1,
        )
        self.slice_totals += totals
        self.epoch_totals += totals
        save = span.ends_epoch or self.has_passed(settings.save_checkpoint_interval, window)
        # A checkpoint without a score could be neither ranked nor pruned.
        validation = save or self.has_passed(settings.validate_interval, window)
        self.due = Due(validation, save, span.ends_slice, span.ends_epoch)

    def has_passed(self, interval: int, window: Window) -> bool:
        """Whether the step that was just taken reached a multiple of the interval."""
        return interval > 0 and self.progress.step_in_epoch % interval < len(window.batches)

    def end_slice(self) -> None:
        self.progress = replace(self.progress, data_slice=self.progress.data_slice + 1, batches_done=0)
        self.slice_totals = Totals()

    def end_epoch(self) -> None:
        self.progress = Progress(epoch=self.progress.epoch + 1, step=self.progress.step)
        self.slice_totals = self.epoch_totals = Totals()

    def has_plateaued(self, settings: TrainSettings) -> bool:
        return 0 < settings.early_stopping_patience <= self.plateau.epochs


_ADAPTER = TypeAdapter(RunState)
