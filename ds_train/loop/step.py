"""One optimizer step: this rank's batches, one small all-reduce, and the update."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from ds_train import distributed
from ds_train.data.batches import StepBatches
from ds_train.engine.engine import Engine, Update
from ds_train.engine.layer_order import require_same_layer_order
from ds_train.loop.batch_runner import BatchRunner
from ds_train.loop.step_counts import StepCounts, StepFlags
from ds_train.metrics.totals import DeviceTotals, Totals
from ds_train.model.buffers import BufferSnapshot

_PHASES = ("forward_time", "backward_time", "optim_time")


@dataclass(frozen=True)
class Skip:
    """Why a step's update was not applied."""

    reason: str
    is_routine: bool = False  # fp16 finds its loss scale by overflowing


@dataclass(frozen=True)
class StepOutcome:
    """What a step gave. It is the same on every rank, but for `rank_totals` and `seconds`."""

    update: Update
    counts: StepCounts
    totals: Totals
    rank_totals: Totals
    seconds: dict[str, float]  # by phase
    skip: Skip | None


def run_step(runner: BatchRunner, step: StepBatches, read_flags: Callable[[], StepFlags]) -> StepOutcome:
    """Collective. The flags are read as late as possible, so that a signal during this step is acted on after it."""
    engine = runner.engine
    totals = DeviceTotals(engine.device)
    seconds = dict.fromkeys(_PHASES, 0.0)
    buffers_before = runner.snapshot_buffers()
    losses = []
    weights = []

    with _restored_after_an_error(buffers_before), ExitStack() as accumulation:
        accumulation.enter_context(engine.accumulating())
        for number, batch in enumerate(step.batches, start=1):
            with runner.running(batch):
                with _timed(seconds, "forward_time"):
                    output = runner.forward(batch, totals)
                weight = output.weight
                if step.is_empty:
                    weight = weight + math.nan  # a step of fillers alone must be skipped, or momentum would move on
                with _timed(seconds, "backward_time"):
                    engine.backward(output.loss, weight, is_last=number == len(step.batches))
            losses.append(output.loss.detach())
            weights.append(output.weight)
        with _timed(seconds, "optim_time"):
            accumulation.close()  # stages 1 and 2 reduce their gradients here

    with _timed(seconds, "optim_time"):
        rank_weight = torch.stack(weights).sum()
        rank_counts = StepCounts.pack(step, rank_weight, engine.layer_order.take_checksum(), read_flags())
        reduced = runner.reducer.all_reduce(totals, rank_counts)
        counts = StepCounts.unpack(reduced.counts)
        require_same_layer_order(counts.layer_checksums, counts.squared_layer_checksums)
        update = engine.step(counts.weight)

    skip = None
    if not update.applied:
        buffers_before.restore()
        skip = _explain_skip(engine, step, losses)
    return StepOutcome(update, counts, reduced.all_ranks, reduced.this_rank, seconds, skip)


def _explain_skip(engine: Engine, step: StepBatches, losses: list[torch.Tensor]) -> Skip:
    """Collective."""
    keys: list[str] = []
    keys_with_bad_loss: list[str] = []
    for batch, loss in zip(step.batches, losses, strict=True):
        if not batch.is_filler:
            keys += batch.keys
            if not loss.isfinite():
                keys_with_bad_loss += batch.keys
    keys = distributed.gather_lists(keys)
    keys_with_bad_loss = distributed.gather_lists(keys_with_bad_loss)

    if not keys:
        return Skip("none of its utterances can be read")
    if keys_with_bad_loss:
        return Skip(f"the loss is not finite on the batch of {', '.join(keys_with_bad_loss)}")
    if engine.precision.scales_loss:
        return Skip(f"fp16 overflowed; the loss scale is now {engine.loss_scaler.scale:g}", is_routine=True)
    return Skip(f"the gradient is not finite on {', '.join(keys)}")


@contextmanager
def _restored_after_an_error(buffers: BufferSnapshot) -> Iterator[None]:
    """A caller may catch it and train on, and then the step counts for nothing, like one that is skipped."""
    try:
        yield
    except Exception:
        buffers.restore()
        raise


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - began
