"""What hooks are told."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from ds_train.checkpoint.ledger import Scores
from ds_train.metrics.error_rates import Transcript


@dataclass(frozen=True)
class Progress:
    """Where a run stands. Enough to find the next batch at any world size."""

    epoch: int = 0  # whole epochs done
    data_slice: int = 0
    batches_done: int = 0  # in this slice, over all ranks
    step_in_epoch: int = 0  # one rank's batches in this epoch, which is what FunASR's intervals count
    step: int = 0  # optimizer steps since the start, skipped ones too

    @property
    def epoch_number(self) -> int:
        """The epoch, counted from 1, that the last step belonged to."""
        return self.epoch + 1 if self.step_in_epoch else self.epoch


@dataclass
class Run:
    """The run as it stands. The trainer keeps `progress` up to date."""

    model: nn.Module
    output_dir: Path
    max_epoch: int
    data_slices: int
    progress: Progress


@dataclass(frozen=True)
class StepReport:
    stats: dict[str, float]  # weighted means over all ranks, "loss" among them
    rank_stats: dict[str, float]  # the same for this rank alone
    slice_stats: dict[str, float]  # running means since the data slice began
    lr: float
    grad_norm: float
    loss_scale: float
    applied: bool
    utterances: int
    audio_seconds: float
    seconds: dict[str, float]  # data_load, forward_time, backward_time, optim_time, total_time
    slice_batches: int
    is_logged: bool  # log_interval has come round, or the epoch ends


@dataclass(frozen=True)
class ValidationReport:
    set_name: str
    stats: dict[str, float]
    utterances: int
    examples: list[Transcript] = field(default_factory=list)


@dataclass(frozen=True)
class EpochReport:
    train: dict[str, float]
    validation: Scores


@dataclass(frozen=True)
class SaveReport:
    step: int
    shards: Path
    weights: Path | None  # None for a save caused by a signal
    is_best: bool
    pause_seconds: float  # how long training stood still


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    weights: Path | None  # the file to use: the average or the best, whichever scored better
    scores: Scores  # that file's, by validation set
    steps: int
    signal: int | None = None  # the signal that stopped the run after a save
