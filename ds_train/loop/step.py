"""One optimizer step: this rank's batches, one small all-reduce, and the update."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ds_train import distributed
from ds_train.data.batches import Batch, StepBatches, Unreadable
from ds_train.engine.engine import Engine, Update
from ds_train.engine.gradients.layer_order import require_same_layer_order
from ds_train.loop.batch_runner import BatchRunner, OutOfMemory
from ds_train.loop.splitting import BatchSplitter, free_memory
from ds_train.loop.step_counts import StepCounts, StepFlags
from ds_train.metrics.totals import DeviceTotals, Totals
from ds_train.model.snapshot import BufferSnapshot

_PHASES = ("forward_time", "backward_time", "optim_time")


@dataclass(frozen=True)
class Skip:
    """Why a step's update was not applied."""

    reason: str
    is_routine: bool = False  # fp16 finds its loss scale by overflowing


@dataclass(frozen=True)
class StepOutcome:
    """What a step gave. It is the same on every rank, but for `rank_totals`, `seconds` and `unreadable`."""

    update: Update
    counts: StepCounts
    totals: Totals
    rank_totals: Totals
    seconds: dict[str, float]  # by phase
    skip: Skip | None
    unreadable: tuple[Unreadable, ...]


@dataclass
class _Attempt:
    """What this rank's batches have given so far."""

    totals: DeviceTotals
    weight: torch.Tensor
    losses: list[torch.Tensor] = field(default_factory=list)
    failed: Batch | None = None  # the one that ran out of memory


def run_step(
    runner: BatchRunner, step: StepBatches, read_flags: Callable[[], StepFlags], splitter: BatchSplitter | None
) -> StepOutcome:
    """Collective. The flags are read as late as possible, so that a signal during this step is acted on after it.

    With a splitter, all ranks start the step again when one has run out of memory.
    """
    engine = runner.engine
    seconds = dict.fromkeys(_PHASES, 0.0)
    planned = step
    rounds = len(step.batches)
    while True:
        buffers_before = runner.snapshot_buffers()
        with _abandoned_after_an_error(engine, buffers_before):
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
        step = splitter.step_again(step, attempt.failed)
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
    """Every rank takes part in `rounds` backwards, also if it has fewer batches, or has run out of memory."""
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
    with runner.running(batch):
        with _timed(seconds, "forward_time"):
            output = runner.forward(batch, attempt.totals)
        attempt.losses.append(output.loss.detach())
        attempt.weight = attempt.weight + output.weight
        weight = output.weight
        if is_empty:
            weight = weight + math.nan  # a step of fillers alone must be skipped, or momentum would move on
        with _timed(seconds, "backward_time"):
            runner.engine.backward(output.loss, weight, is_last=is_last)


def _update(engine: Engine, counts: StepCounts) -> Update:
    require_same_layer_order(counts.layer_checksums, counts.squared_layer_checksums)
    if counts.has_late_gradients:
        engine.reduce_late_gradients()
        return engine.step(counts.weight)  # they have changed the norm
    return engine.step(counts.weight, counts.gradient_norm)


def _explain_skip(engine: Engine, step: StepBatches, losses: list[torch.Tensor]) -> Skip:
    """Collective."""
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
def _abandoned_after_an_error(engine: Engine, buffers: BufferSnapshot) -> Iterator[None]:
    """A caller may catch it and train on, and then the step counts for nothing, like one that is skipped."""
    try:
        yield
    except BaseException:
        engine.abandon_step()
        buffers.restore()
        raise


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - began
