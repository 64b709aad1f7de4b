"""The objects that hooks receive at each event. These classes are public, and docs/library.md describes them."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from ds_train.checkpoint.ledger import Scores


@dataclass(frozen=True)
class Progress:
    """A run's position, which is enough to find the next batch on any number of ranks.

    Checkpoints store these field names.
    """

    epoch: int = 0  # completed epochs
    data_slice: int = 0
    batches_done: int = 0  # in this slice, over all ranks
    step_in_epoch: int = 0  # batches per rank in this epoch, not steps; the recipe's intervals count these
    step: int = 0  # optimizer steps since the run began, including skipped ones

    @property
    def epoch_number(self) -> int:
        """The epoch, counted from 1, that the last step belonged to. It is 0 before the first step."""
        if self.step_in_epoch == 0:
            return self.epoch
        return self.epoch + 1


@dataclass
class Run:
    """The run's current state, which every event receives. The trainer keeps `progress` up to date."""

    model: nn.Module
    output_dir: Path
    max_epoch: int
    data_slices: int
    progress: Progress
    max_steps: int | None = None


@dataclass(frozen=True)
class StepReport:
    """One optimizer step, for `after_step`."""

    stats: dict[str, float]  # weighted means over all ranks, "loss" among them
    rank_stats: dict[str, float]  # the same for this rank alone
    slice_stats: dict[str, float]  # running means since the data slice began
    lr: float
    grad_norm: float
    loss_scale: float
    applied: bool  # False if the update was skipped
    utterances: int
    audio_seconds: float
    seconds: dict[str, float]  # data_load, forward_time, backward_time, optim_time, total_time
    slice_batches: int  # the number of batches in the data slice
    is_logged: bool  # whether this step gets a log line: at each `log_interval`, and at an epoch's end


@dataclass(frozen=True)
class Transcript:
    """One decoded item: its key, the correct text, and the model's text."""

    key: str
    reference: str
    hypothesis: str


@dataclass(frozen=True)
class ValidationReport:
    """One validation set's scores, for `after_validation`."""

    set_name: str
    stats: dict[str, float]
    utterances: int
    examples: list[Transcript] = field(default_factory=list)


@dataclass(frozen=True)
class EpochReport:
    """An epoch's mean training stats and its last validation, for `after_epoch`."""

    train: dict[str, float]
    validation: Scores


@dataclass(frozen=True)
class SaveReport:
    """A save that has reached the disk, for `after_save`."""

    step: int
    shards: Path
    weights: Path | None  # None for a save caused by a signal
    is_best: bool
    pause_seconds: float  # how long training was paused


@dataclass(frozen=True)
class RunResult:
    """How a run ended, for `after_train`. `ds_train.train` returns it."""

    output_dir: Path
    weights: Path | None  # the recommended checkpoint: the blend, or else the better of average and best
    scores: Scores  # that checkpoint's scores, by validation set
    steps: int
    signal: int | None = None  # the signal that stopped the run after a save; SIGALRM for `max_hours`
