"""Runs one optimizer step: this rank's batches, one small all-reduce of stats and counts, and the update."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ds_train import distributed
from ds_train.data.batches import Batch, StepBatches, Unreadable
from ds_train.engine.engine import Engine, Update
from ds_train.engine.gradients.layer_order import require_same_layer_order
from ds_train.loop.batch_runner import BatchRunner, OutOfMemory
from ds_train.loop.splitting import BatchSplitter, free_memory
from ds_train.metrics.totals import DeviceTotals, Totals
from ds_train.model.host_copies import upload
from ds_train.model.snapshot import BufferSnapshot

_PHASES = ("forward_time", "backward_time", "optim_time")


class StepFlags(NamedTuple):
    """Events that one rank may notice alone, and on which all ranks must act at the same step."""

    interrupted: bool  # Ctrl-C
    terminated: bool  # another signal, or the launcher's death
    out_of_time: bool  # `max_hours` has passed
    save_committed: bool  # rank 0 has finished a save in the background
    compiling_failed: bool
    missed_a_graph: bool  # a batch has run without CUDA graphs, for the first time


@dataclass(frozen=True)
class StepCounts:
    """A step's counts and flags, summed over all ranks in the same all-reduce as the stats."""

    weight: float
    gradient_norm: float  # at stage 0, as the engine measured it
    items: int
    length: int
    unreadable: int
    layer_checksums: float
    squared_layer_checksums: float
    out_of_memory: bool  # on any rank
    has_late_gradients: bool
    flags: StepFlags  # each true if it was on any rank

    @staticmethod
    def pack(
        step: StepBatches, weight: torch.Tensor, engine: Engine, flags: StepFlags, *, out_of_memory: bool
    ) -> torch.Tensor:
        """Return this rank's counts and flags as a vector on the device, in the order of the fields, to all-reduce.

        At stage 0, rank 0 also measures the gradient norm. The step's loss weight is never copied to the host.
        """
        real_batches = [batch for batch in step.batches if not batch.is_dummy]
        items = sum(len(batch.keys) for batch in real_batches)
        length = sum(batch.length for batch in real_batches)
        checksum = engine.layer_order.take_checksum()
        counts = [items, length, len(step.unreadable), checksum, checksum**2]
        norm = torch.zeros_like(weight)
        if engine.config.stage == 0 and distributed.is_master():  # all ranks hold the same gradient
            norm = engine.measure_gradient().double()
        on_host = torch.tensor([*counts, out_of_memory, engine.has_late_gradients, *flags], dtype=torch.float64)
        return torch.cat([weight[None], norm[None], upload(on_host, weight.device)])

    @classmethod
    def unpack(cls, sums: list[float]) -> "StepCounts":
        """Build the counts from the vector of `pack`, after it has been summed over all ranks."""
        weight, norm, items, length, unreadable, checksums, squared_checksums, *flag_counts = sums
        out_of_memory, has_late_gradients, *flags = (count > 0 for count in flag_counts)
        counts = (int(items), int(length), int(unreadable))
        return cls(
            weight, norm, *counts, checksums, squared_checksums, out_of_memory, has_late_gradients, StepFlags(*flags)
        )


@dataclass(frozen=True)
class Skip:
    """Why a step's update was not applied."""

    reason: str
    is_routine: bool = False  # fp16 finds its loss scale by overflowing


@dataclass(frozen=True)
class StepOutcome:
    """The result of a step. It is the same on every rank, except for `rank_totals`, `seconds` and `unreadable`."""

    update: Update
    counts: StepCounts
    totals: Totals
    rank_totals: Totals
    seconds: dict[str, float]  # by phase
    skip: Skip | None
    unreadable: tuple[Unreadable, ...]


@dataclass
class _Attempt:
    """The results so far of this rank's batches, in one attempt at a step."""

    totals: DeviceTotals
    weight: torch.Tensor
    losses: list[torch.Tensor] = field(default_factory=list)
    failed: Batch | None = None  # the one that ran out of memory


def run_step(
    runner: BatchRunner, step: StepBatches, read_flags: Callable[[], StepFlags], splitter: BatchSplitter | None
) -> StepOutcome:
    """Run a step's batches forward and backward, update the weights, and return the step's stats and outcome.

    With a splitter, all ranks retry the step when one runs out of memory. The stop and save flags are read as late as
    possible, so that a signal during this step takes effect right after it. All ranks must call it.
    """
    engine = runner.engine
    seconds = dict.fromkeys(_PHASES, 0.0)
    planned = step
    rounds = len(step.batches)
    while True:
        buffers_before = runner.snapshot_buffers()
        with _undo_step_on_error(engine, buffers_before):
            attempt = _run_batches(runner, step, rounds, seconds, may_fail=splitter is not None)
        with _timed(seconds, "optim_time"):
            rank_counts = StepCounts.pack(
                step, attempt.weight, engine, read_flags(), out_of_memory=bool(attempt.failed)
            )
            reduced = runner.reducer.all_reduce(attempt.totals, rank_counts)
            counts = StepCounts.unpack(reduced.counts)
        if not (splitter and counts.out_of_memory):
            break
        engine.abandon_step()
        buffers_before.restore()
        step = splitter.reread_step(step, attempt.failed)
        rounds = max(1, *distributed.all_gather_object(len(step.batches)))

    was_repeated = step is not planned
    if splitter and was_repeated:
        splitter.report()
    skip = None
    if was_repeated and counts.items == 0:
        engine.abandon_step()
        update = Update(applied=False, grad_norm=math.nan)
        skip = Skip("none of its utterances fits in memory")
    else:
        with _timed(seconds, "optim_time"):
            update = _update(engine, counts)
    if not update.applied:
        buffers_before.restore()
        skip = skip or _explain_skip(engine, step, attempt.losses)
    return StepOutcome(update, counts, reduced.all_ranks, reduced.this_rank, seconds, skip, step.unreadable)


def _run_batches(
    runner: BatchRunner, step: StepBatches, rounds: int, seconds: dict[str, float], *, may_fail: bool
) -> _Attempt:
    """Run this rank's batches forward and backward, and return their summed stats, loss weight and losses.

    Every rank joins the collectives of `rounds` backward passes, even if it has fewer batches or has run out of memory.
    With `may_fail`, running out of memory is recorded in the result where possible, and not raised.
    """
    engine = runner.engine
    attempt = _Attempt(DeviceTotals(engine.device), torch.zeros((), dtype=torch.float64, device=engine.device))
    for number in range(rounds):
        is_last = number == rounds - 1
        if number < len(step.batches) and not attempt.failed:
            batch = step.batches[number]
            try:
                _run_batch(runner, batch, attempt, seconds, is_last=is_last, is_empty=step.is_empty)
                continue
            except OutOfMemory:
                if not (may_fail and engine.is_in_step_with_other_ranks):
                    raise
            attempt.failed = batch
            free_memory()
        engine.skip_backward(is_last=is_last)
    return attempt


def _run_batch(
    runner: BatchRunner, batch: Batch, attempt: _Attempt, seconds: dict[str, float], *, is_last: bool, is_empty: bool
) -> None:
    """Run one batch forward and backward, and add its loss, loss weight and stats to `attempt`."""
    with runner.running(batch):
        with _timed(seconds, "forward_time"):
            output = runner.forward(batch, attempt.totals)
        attempt.losses.append(output.loss.detach())
        attempt.weight = attempt.weight + output.weight
        weight = output.weight
        if is_empty:
            weight = weight + math.nan  # skip a step of only dummy batches, or momentum would move the weights
        with _timed(seconds, "backward_time"):
            runner.engine.backward(output.loss, weight, is_last=is_last)


def _update(engine: Engine, counts: StepCounts) -> Update:
    """Take the optimizer step, and return the gradient norm and whether the update was applied.

    First check that all ranks ran the same layers, and finish reducing the gradients.
    """
    require_same_layer_order(counts.layer_checksums, counts.squared_layer_checksums)
    if counts.has_late_gradients:
        engine.reduce_late_gradients()
        return engine.step(counts.weight)  # the late gradients have changed the norm, so it is measured again
    return engine.step(counts.weight, counts.gradient_norm)


def _explain_skip(engine: Engine, step: StepBatches, losses: list[torch.Tensor]) -> Skip:
    """Return why the optimizer update was skipped, naming any utterances involved. All ranks must call it."""
    keys: list[str] = []
    keys_with_bad_loss: list[str] = []
    for batch, loss in zip(step.batches, losses, strict=True):
        if not batch.is_dummy:
            keys += batch.keys
            if not loss.isfinite():
                keys_with_bad_loss += batch.keys
    keys = distributed.all_gather_lists(keys)
    keys_with_bad_loss = distributed.all_gather_lists(keys_with_bad_loss)

    if not keys:
        return Skip("none of its utterances can be read")
    if keys_with_bad_loss:
        return Skip(f"the loss is not finite on the batch of {', '.join(keys_with_bad_loss)}")
    if engine.precision.scales_loss:
        return Skip(f"fp16 overflowed; the loss scale is now {engine.loss_scaler.scale:g}", is_routine=True)
    return Skip(f"the gradient is not finite on {', '.join(keys)}")


@contextmanager
def _undo_step_on_error(engine: Engine, buffers: BufferSnapshot) -> Iterator[None]:
    """Discard the step's gradients and restore the model's buffers if the block raises.

    A caller may catch the error and keep training, and the failed step must then have no effect.
    """
    try:
        yield
    except BaseException:
        engine.abandon_step()
        buffers.restore()
        raise


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    """Add the block's duration to `seconds[phase]`."""
    began = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - began
