"""Checks that take seconds, and save a night: run on every start, and at more length by `ds-train check`."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ds_train import distributed
from ds_train.config.settings import DataSettings
from ds_train.config.zero import EngineConfig, Precision
from ds_train.data.corpus import Corpus, hours
from ds_train.data.feed import TrainingFeed
from ds_train.engine import runtime
from ds_train.engine.optimizers import Optimization, Schedule
from ds_train.engine.trial import is_out_of_memory, model_state_bytes, try_batch
from ds_train.errors import UserError, one_line
from ds_train.log import log

_LONGEST_REPLAY = 100_000


def require_shared_disk(output_dir: Path) -> None:
    if distributed.world_size() == 1:
        return
    name = distributed.from_master(f".{uuid.uuid4().hex}.partial")
    with distributed.together():
        if distributed.is_master():
            (output_dir / name).touch()
    deadline = time.monotonic() + 5  # a network file system shows a new file late
    while (
        not (seen := any(path.name == name for path in output_dir.glob(".*.partial"))) and time.monotonic() < deadline
    ):
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(distributed.gather(seen)) if not sees]
    if distributed.is_master():
        (output_dir / name).unlink()
    if blind:
        raise UserError(
            f"rank {blind[0]} does not see rank 0's {output_dir}. All nodes need output_dir on a shared disk."
        )


def filter_notes(corpus: Corpus) -> Iterator[str]:
    for part in corpus.sets:
        for limit in part.filters:
            yield (
                f"{part.name}: {len(limit.rows):,} of {len(part.source_len):,} utterances "
                f"({hours(part.source_len[limit.rows]):.2f} hours) are left out: {limit.reason}"
            )


def learning_rate_note(optimization: Optimization, model: nn.Module, steps: int) -> tuple[str, bool]:
    """The highest rate that the run reaches, and whether it ends early in its warm-up."""
    optimizer = optimization.make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    wanted = float(optimizer.param_groups[0]["lr"])
    schedule = Schedule(optimization.scheduler, optimizer)
    highest, rising = schedule.lr, False
    for _ in range(min(steps, _LONGEST_REPLAY) - 1):
        schedule.advance()
        rising = schedule.lr > highest
        highest = max(highest, schedule.lr)
    if rising and steps <= _LONGEST_REPLAY and highest < 0.9 * wanted:
        return (
            f"the run ends within its warm-up: in {steps:,} steps the learning rate reaches only {highest:.2e} of "
            f"{wanted:.2e}. Lower scheduler_conf.warmup_steps."
        ), True
    more = " or more" if rising and steps > _LONGEST_REPLAY else ""
    return f"the learning rate reaches {highest:.2e}{more}", False


def try_hardest_batch(
    model: nn.Module, config: EngineConfig, feed: TrainingFeed, settings: DataSettings
) -> EngineConfig:
    """Collective. Out of memory cannot be retried inside ZeRO's collectives, so it is looked for here.

    Returns the configuration to train with: bf16 weights give way to autocast for a model that cannot run on them.
    """
    with distributed.together():
        config = _Probe(model, config, feed, settings).run()
    return next((other for other in distributed.gather(config) if other.precision is Precision.BF16), config)


class _Probe:
    def __init__(self, model: nn.Module, config: EngineConfig, feed: TrainingFeed, settings: DataSettings) -> None:
        self._model, self._config, self._feed, self._settings = model, config, feed, settings

    def run(self) -> EngineConfig:
        config = self._config
        whole = sum(model_state_bytes(self._model, config, 0, 1)[:2])
        if config.stage == 3 and whole > runtime.total_memory() / 4:
            log.info("the hardest batch is not tried first: the model fits this device only when it is sharded")
            return config
        hardest = self._hardest()
        try:
            if not self._fits(hardest):
                raise self._too_big(hardest)
        except (RuntimeError, TypeError) as error:
            if config.precision is not Precision.BF16_WEIGHTS:
                raise
            log.info(f"the model cannot run on bf16 weights here, so it uses bf16 autocast ({one_line(error)[:120]})")
            self._config = replace(config, precision=Precision.BF16)
            return self.run()
        return config

    def _hardest(self) -> np.ndarray:
        """The most padded frames, with a nudge towards long clips for attention's sake. Longest clip first."""
        lengths, best, hardest = self._feed.corpus.source_len, -1.0, np.array([], int)
        for plan in self._feed.first_plans:
            order = np.argsort(plan.starts)
            longest = np.maximum.reduceat(lengths[plan.utterances], plan.starts[order]).astype(float)
            costs = longest * (plan.ends - plan.starts)[order] * (1 + longest / 10_000)
            if costs.max() > best:
                best, hardest = costs.max(), plan[order[costs.argmax()]]
        return hardest[np.argsort(-lengths[hardest], kind="stable")]

    def _fits(self, utterances: np.ndarray) -> bool:
        batch = self._feed.reader.read(utterances, 0, [])
        if batch is None:
            return True
        *_, optimizer = model_state_bytes(self._model, self._config, self._config.stage, distributed.world_size())
        try:
            with torch.random.fork_rng([]):
                try_batch(self._model, self._config, batch.inputs, 0 if runtime.is_cpu() else optimizer)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _too_big(self, hardest: np.ndarray) -> UserError:
        fitting, failing = 0, len(hardest)
        while failing - fitting > max(1, fitting // 8):
            middle = (fitting + failing) // 2
            fitting, failing = (middle, failing) if self._fits(hardest[:middle]) else (fitting, middle)
        longest = int(self._feed.corpus.source_len[hardest[0]])
        problem = f"out of memory on the hardest batch: {len(hardest)} utterances of up to {longest} frames."
        if not fitting:
            return UserError(
                f"{problem} Its longest does not fit alone. Lower dataset_conf.max_source_length, or try "
                "train_conf.activation_checkpointing=true, or a ZeRO stage with offload."
            )
        estimate = fitting if self._settings.batch_type == "example" else int(0.9 * fitting * longest)
        return UserError(
            f"{problem} About dataset_conf.batch_size={estimate} would fit; accum_grad can make up the rest."
        )
