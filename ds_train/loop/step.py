"""One optimizer step: this rank's batches, one small all-reduce, and the update."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ds_train import distributed
from ds_train.config.zero import Precision
from ds_train.data.batches import Batch, Window
from ds_train.data.seeds import seed_all
from ds_train.engine.buffers import Buffers
from ds_train.engine.engine import Engine, Update
from ds_train.engine.trial import is_out_of_memory
from ds_train.errors import RankError, UserError, one_line
from ds_train.loop.watchdog import Watchdog
from ds_train.metrics.totals import Reducer, Tally, Totals
from ds_train.task import ModelOutput


@dataclass(frozen=True)
class StepOutcome:
    """The same on every rank, but for `mine` and `seconds`."""

    update: Update
    totals: Totals
    mine: Totals
    utterances: int
    frames: int
    unreadable: int
    flags: list[bool]  # each true if it was on any rank
    seconds: dict[str, float]
    skip_reason: str = ""
    is_routine_overflow: bool = False  # fp16 finds its loss scale by overflowing


class Stepper:
    def __init__(self, engine: Engine, watchdog: Watchdog, *, equal_weights: bool) -> None:
        self.engine = engine
        self.reducer = Reducer()
        self.watchdog = watchdog
        self._equal_weights = equal_weights
        self._buffers = Buffers.find(engine.model)

    def run(self, window: Window, flags: Callable[[], Sequence[bool]]) -> StepOutcome:
        engine, tally, before = self.engine, Tally(self.engine.device), Buffers(self._buffers)
        seconds = {"forward_time": 0.0, "backward_time": 0.0}
        weights, losses = [], []
        with engine.accumulating():
            for number, batch in enumerate(window.batches, start=1):
                with self.running(batch):
                    began = time.perf_counter()
                    output, weight = self.forward(batch, tally)
                    forward_done = time.perf_counter()
                    engine.backward(
                        output.loss,
                        weight + math.nan if window.is_empty else weight,
                        is_last=number == len(window.batches),
                    )
                seconds["forward_time"] += forward_done - began
                seconds["backward_time"] += time.perf_counter() - forward_done
                weights.append(weight)
                losses.append(output.loss.detach())
            began = time.perf_counter()
        real = [batch for batch in window.batches if not batch.is_filler]
        route = engine.take_route()
        counts = [sum(len(batch.keys) for batch in real), sum(batch.frames for batch in real), len(window.unreadable)]
        on_host = torch.tensor([*counts, route, route**2, *flags()], dtype=torch.float64)
        reduced = self.reducer.reduce(tally, torch.cat([torch.stack(weights).sum()[None], on_host.to(engine.device)]))
        total_weight, utterances, frames, unreadable, routes, route_squares, *raised = reduced.counts
        _require_one_route(routes, route_squares)
        update = engine.step(total_weight)
        seconds["optim_time"] = time.perf_counter() - began
        outcome = StepOutcome(
            update=update,
            totals=reduced.everyone,
            mine=reduced.mine,
            utterances=int(utterances),
            frames=int(frames),
            unreadable=int(unreadable),
            flags=[count > 0 for count in raised],
            seconds=seconds,
        )
        if update.applied:
            return outcome
        before.restore()
        return self._explained(outcome, window, losses)

    def _explained(self, outcome: StepOutcome, window: Window, losses: list[torch.Tensor]) -> StepOutcome:
        pairs = zip(window.batches, losses, strict=True)
        mine = [(batch.keys, bool(loss.isfinite())) for batch, loss in pairs if not batch.is_filler]
        batches = [batch for part in distributed.gather(mine) for batch in part]
        if not batches:
            return replace(outcome, skip_reason="none of its utterances can be read")
        if culprits := [key for keys, is_finite in batches if not is_finite for key in keys]:
            return replace(outcome, skip_reason=f"the loss is not finite on the batch of {', '.join(culprits)}")
        if self.engine.config.precision is Precision.FP16:
            reason = f"fp16 overflowed; the loss scale is now {self.engine.scaling.scale:g}"
            return replace(outcome, skip_reason=reason, is_routine_overflow=True)
        everything = ", ".join(key for keys, _ in batches for key in keys)
        return replace(outcome, skip_reason=f"the gradient is not finite on {everything}")

    def forward(self, batch: Batch, tally: Tally) -> tuple[ModelOutput, torch.Tensor]:
        """The model's output, and the weight that it counts with."""
        if batch.seed is not None:
            seed_all(batch.seed, self.engine.device)
        output = self.engine.forward(batch.inputs)
        if batch.is_filler:
            return output, torch.zeros_like(output.weight)
        weight = torch.ones_like(output.weight) if self._equal_weights else output.weight
        tally.add(output.stats, weight)
        return output, weight

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """Around a batch's forward and backward: names it if they fail, and lets a filler leave no trace."""
        before = Buffers(self._buffers if batch.is_filler else [])
        self.watchdog.beat()
        try:
            yield
        except Exception as error:
            where = f"the batch of {len(batch.keys)} utterances ({batch.frames} frames): {', '.join(batch.keys)}"
            if is_out_of_memory(error):
                raise RankError(
                    f"out of memory on {where}\n  {one_line(error)}\n"
                    "  The last checkpoint is whole. Lower dataset_conf.batch_size and run the same command again."
                ) from error
            self.watchdog.activity = f"running {where}"
            raise
        before.restore()
        self.watchdog.beat()


def _require_one_route(total: float, squares: float) -> None:
    """Numbers are all equal exactly when their variance is zero."""
    if round(total) ** 2 != round(squares) * distributed.world_size():
        raise UserError("the ranks ran different layers of the model, which ZeRO stage 3 cannot train. Use stage 2.")
