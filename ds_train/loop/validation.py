"""Validation: each item once, in batches that do not depend on the world size."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.config.field_types import DEFAULT_SET
from ds_train.data.bad_data import BadDataLog
from ds_train.data.batches import Batch, StepBatches, Unreadable
from ds_train.data.caller_loader import steps_from
from ds_train.data.corpus import Corpus
from ds_train.data.loaders import ValidationLoader
from ds_train.data.step_reader import StepReader
from ds_train.hooks.events import Transcript, ValidationReport
from ds_train.loop.batch_runner import BatchRunner, OutOfMemory
from ds_train.loop.splitting import BatchSplitter, free_memory
from ds_train.loop.stopping import StopRequest
from ds_train.metrics.stats import ERROR_RATES, NON_FINITE_BATCHES, STANDARD_METRICS
from ds_train.metrics.totals import DeviceTotals
from ds_train.task import ModelOutput
from ds_train.utils.errors import unknown_name
from ds_train.utils.log import log

# A model's own stats of these names are teacher-forced fractions. The plain names are kept for a decoder's.
_RENAMED_STATS = {name: f"model_{name}" for name in ERROR_RATES}


class Decoder(Protocol):
    """Scores what a model puts out when it is not shown the targets. `SpeechDecoder` is the one for speech."""

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None: ...

    def unload(self) -> None: ...

    def fingerprint(self, corpus: Corpus) -> str:
        """Changes when the same weights would get other scores on the corpus. Empty for the usual way to score."""

    def score(self, corpus: Corpus, after_batch: Callable[[], None]) -> tuple[dict[str, float], list[Transcript]]:
        """Collective: stats, and a few examples. `after_batch` is collective too."""


class Validator:
    """Scores the engine's model on each validation set, for the trainer. A signal ends that with `Stopped`."""

    def __init__(
        self,
        runner: BatchRunner,
        loaders: Mapping[str, ValidationLoader],
        bad_data: BadDataLog,
        decoder: Decoder | None,
        stop_request: StopRequest,
        splitter_for: Callable[[StepReader], BatchSplitter | None],
    ) -> None:
        self.caller_loader: Iterable[Mapping[str, Any]] | None = None  # `legacy.Trainer` brings its own batches
        self._runner = runner
        self._engine = runner.engine
        self._loaders = loaders
        self._bad_data = bad_data
        self._decoder = decoder
        self._stop_request = stop_request
        self._splitters = {name: splitter_for(loader.reader) for name, loader in loaders.items()}

    def reports(self, weights: Weights | None = None, *, are_initial: bool = False) -> Iterator[ValidationReport]:
        """Collective. `weights` are the ones that the model holds, where the engine's masters have others."""
        for name, loader in self._loaders.items():
            report = self._score(name, loader.steps(), loader.corpus)
            if self._decoder:
                stats, examples = self._decode(self._decoder, loader.corpus, weights or {}, are_initial)
                report = replace(report, stats=report.stats | stats, examples=examples)
            yield report

        if self.caller_loader is not None:
            yield self._score(DEFAULT_SET, steps_from(self.caller_loader, accum_grad=1))

    def loss_on_first_set(self) -> float:
        """Return the loss on the set that ranks, without decoding. Collective."""
        name, loader = next(iter(self._loaders.items()))
        return self._score(name, loader.steps()).stats["loss"]

    def require_stat(self, stat: str) -> None:
        """Collective. Runs the set that ranks until the model reports the stat, as most do on the first batch."""
        if not self._loaders:
            return
        set_name, loader = next(iter(self._loaders.items()))
        totals = DeviceTotals(self._engine.device)
        reported: set[str] = set()
        with self._evaluating():
            for step in loader.steps():
                self._run_batches([step], totals, [], self._splitters[set_name])
                reported.update(_RENAMED_STATS.get(name, name) for name in distributed.all_gather_lists(totals.sums))
                if stat in reported:
                    return
        raise unknown_name("train_conf.avg_keep_nbest_models_type", stat, reported | STANDARD_METRICS.keys())

    def _decode(
        self, decoder: Decoder, corpus: Corpus, weights: Weights, are_initial: bool
    ) -> tuple[dict[str, float], list[Transcript]]:
        live = self._engine.each_weight()
        named = ((name, weights.get(name, value)) for names, value in live for name in names)
        try:
            decoder.load(named, are_initial=are_initial)
            return decoder.score(corpus, self._after_batch)
        finally:
            decoder.unload()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        model = self._engine.model
        distributed.synchronize_params(model, buffers_only=True)  # BatchNorm's statistics are rank 0's
        model.eval()
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._engine.abandon_step()  # a forward may be half done
            raise
        finally:
            model.train()
            self._engine.layer_order.take_checksum()  # so that the next step's is of that step alone

    def _after_batch(self) -> None:
        self._runner.watchdog.beat()
        self._stop_request.check()

    def _score(self, name: str, steps: Iterable[StepBatches], corpus: Corpus | None = None) -> ValidationReport:
        totals = DeviceTotals(self._engine.device)
        unreadable: list[Unreadable] = []
        splitter = self._splitters.get(name)
        with self._evaluating():
            counts = self._run_batches(steps, totals, unreadable, splitter)
        if splitter:
            splitter.report()

        unreadable = distributed.all_gather_lists(unreadable)
        reduced = self._runner.reducer.all_reduce(totals, counts)
        non_finite_batches, items = map(int, reduced.counts)
        if corpus is not None:
            self._bad_data.report(corpus, unreadable)
        if non_finite_batches:
            log.warning(
                f"{non_finite_batches} batches of {name} have a loss that is not finite; the mean is without them, "
                "and a checkpoint with fewer such batches ranks higher"
            )

        stats = {"loss": math.nan}
        for stat, mean in reduced.all_ranks.means().items():
            stats[_RENAMED_STATS.get(stat, stat)] = mean
        if non_finite_batches:
            stats[NON_FINITE_BATCHES] = non_finite_batches
        return ValidationReport(name, stats, utterances=items)

    def _run_batches(
        self,
        steps: Iterable[StepBatches],
        totals: DeviceTotals,
        unreadable: list[Unreadable],
        splitter: BatchSplitter | None,
    ) -> torch.Tensor:
        """Adds to `totals` and `unreadable`. Returns two counts: batches whose loss is not finite, and items."""
        needs_dummies = self._engine.config.stage == 3  # only there does a forward hold collectives
        non_finite_batches = torch.zeros(1, dtype=torch.float64, device=self._engine.device)
        items = 0
        for step in steps:
            unreadable.extend(step.unreadable)
            batches = [batch for batch in step.batches if needs_dummies or not batch.is_dummy]
            while batches:
                batch = batches.pop(0)
                output = self._forward(batch, totals, may_fail=splitter is not None)
                if output is None and splitter:
                    free_memory()
                    batches += splitter.halves(batch, unreadable)
                elif output is not None and not batch.is_dummy:
                    non_finite_batches += ~output.loss.isfinite()
                    items += len(batch.keys)
            self._after_batch()
        return torch.cat([non_finite_batches, torch.full_like(non_finite_batches, items)])

    def _forward(self, batch: Batch, totals: DeviceTotals, *, may_fail: bool) -> ModelOutput | None:
        """None if it runs out of memory, and may."""
        try:
            with self._runner.running(batch):
                return self._runner.forward(batch, totals)
        except OutOfMemory:
            if not may_fail:
                raise
        self._engine.abandon_step()
        return None
