"""Scores the model on the validation sets: each item once, in batches that do not depend on the number of ranks."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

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
from ds_train.loop.batch_runner import BatchRunner, Forward, OutOfMemory
from ds_train.loop.splitting import BatchSplitter, free_memory
from ds_train.loop.stopping import StopRequest
from ds_train.metrics.stats import ERROR_RATES, LOSS, NON_FINITE_BATCHES, STANDARD_METRICS
from ds_train.metrics.totals import DeviceTotals
from ds_train.task import ModelOutput
from ds_train.utils.errors import unknown_name_error
from ds_train.utils.log import log

# A model's own error rates are teacher-forced fractions, so they are renamed. The decoder's keep the plain names.
_RENAMED_STATS = {name: f"model_{name}" for name in ERROR_RATES}


class Decoder(Protocol):
    """The interface for scoring a model's output without teacher forcing. `SpeechDecoder` implements it for speech."""

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Prepare to decode with these named weights. `are_initial` marks the weights that the run started from."""

    def unload(self) -> None:
        """Free the memory that `load` took."""

    def fingerprint(self, corpus: Corpus) -> str:
        """Return a string that changes when the same weights would score differently on this corpus.

        It is empty for the default way of scoring.
        """

    def cache_bytes(self) -> int:
        """Return the most memory that decoding one utterance takes beside the weights, or 0 if that is not known."""

    def decodes_start_alike(self) -> bool:
        """Return whether `are_initial` makes no difference to decoding."""

    def score(self, corpus: Corpus, after_batch: Callable[[], None]) -> tuple[dict[str, float], list[Transcript]]:
        """Decode the corpus, and return its stats and a few example transcripts.

        All ranks must call it, and each must call `after_batch` the same number of times.
        """


@runtime_checkable
class OnePassDecoder(Protocol):
    """A `Decoder` that also computes the loss, so that what the two have in common is computed once."""

    def validate(
        self,
        corpus: Corpus,
        run_batches: Callable[[Forward], ValidationReport],
        on_progress: Callable[[], None],
        *,
        with_checks: bool,
    ) -> ValidationReport:
        """Return a set's report, with its loss and its error rates. All ranks must call it.

        `run_batches` passes this rank's batches to the given function, and reports the means of what that returns.
        `on_progress` is called while one batch takes long. `with_checks` adds the stats in `metrics.stats.CHECKS`.
        """


class Validator:
    """Scores the engine's model on each validation set. A stop request interrupts it with `Stopped`."""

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

    def reports(
        self, weights: Weights | None = None, *, are_initial: bool = False, skipped: Collection[str] = ()
    ) -> Iterator[ValidationReport]:
        """Score each validation set in turn, except those named in `skipped`, and yield its report.

        Pass `weights` if the model holds other weights than the engine's master copies, such as an average.
        `are_initial` marks the weights that the run started from. All ranks must call it.
        """
        decoder = self._decoder
        for number, (name, loader) in enumerate(self._loaders.items()):
            if name in skipped:
                continue
            run_batches = partial(self._score, name, loader.steps(), loader.corpus)
            if decoder is None:
                report = run_batches()
            elif isinstance(decoder, OnePassDecoder):
                with self._loaded(decoder, weights or {}, are_initial):
                    beat = self._runner.watchdog.beat
                    report = decoder.validate(loader.corpus, run_batches, beat, with_checks=number == 0)
            else:
                report = run_batches()
                with self._loaded(decoder, weights or {}, are_initial):
                    stats, examples = decoder.score(loader.corpus, self._after_batch)
                report = replace(report, stats=report.stats | stats, examples=examples)
            yield report

        if self.caller_loader is not None:
            yield self._score(DEFAULT_SET, steps_from(self.caller_loader, accum_grad=1))

    def loss_on_first_set(self) -> float:
        """Return the loss on the first validation set, without decoding. All ranks must call it."""
        name, loader = next(iter(self._loaders.items()))
        return self._score(name, loader.steps()).stats[LOSS.name]

    def require_stat(self, stat: str) -> None:
        """Raise a UserError unless the model reports this stat on the first validation set.

        It stops at the first batch that has the stat. All ranks must call it.
        """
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
        raise unknown_name_error("train_conf.avg_keep_nbest_models_type", stat, reported | STANDARD_METRICS.keys())

    @contextmanager
    def _loaded(self, decoder: Decoder, weights: Weights, are_initial: bool) -> Iterator[None]:
        """Give the decoder the engine's weights for the block. `weights` override the tensors of the same name."""
        live = self._engine.each_weight()
        named = ((name, weights.get(name, value)) for names, value in live for name in names)
        try:
            decoder.load(named, are_initial=are_initial)
            yield
        finally:
            decoder.unload()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Run the block in eval mode and without gradients, with rank 0's buffers on every rank."""
        model = self._engine.model
        distributed.synchronize_params(model, buffers_only=True)  # use rank 0's BatchNorm statistics
        model.eval()
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._engine.abandon_step()  # a forward may be half done
            raise
        finally:
            model.train()
            self._engine.layer_order.take_checksum()  # reset it, so that the next step's checksum covers only that step

    def _after_batch(self) -> None:
        """Report progress to the watchdog, and raise `Stopped` if a rank was asked to stop. All ranks must call it."""
        self._runner.watchdog.beat()
        self._stop_request.check()

    def _score(
        self, name: str, steps: Iterable[StepBatches], corpus: Corpus | None = None, instead: Forward | None = None
    ) -> ValidationReport:
        """Run a validation set's batches, and return a report of the mean stats over all ranks.

        If `corpus` is given, unreadable items go to the bad-data log. `instead` runs the batches in the engine's place.
        """
        totals = DeviceTotals(self._engine.device)
        unreadable: list[Unreadable] = []
        splitter = self._splitters.get(name)
        with self._evaluating():
            counts = self._run_batches(steps, totals, unreadable, splitter, instead)
        if splitter:
            splitter.report()

        unreadable = distributed.all_gather_lists(unreadable)
        reduced = self._runner.reducer.all_reduce(totals, counts)
        non_finite_batches, items = map(int, reduced.counts)
        if corpus is not None:
            self._bad_data.report(corpus, unreadable)
        if non_finite_batches:
            log.warning(
                f"{non_finite_batches} batches of {name} have a loss that is not finite; the mean leaves them out, "
                "and a checkpoint with fewer such batches ranks higher"
            )

        stats = {LOSS.name: math.nan}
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
        instead: Forward | None = None,
    ) -> torch.Tensor:
        """Run the batches forward, adding to `totals` and `unreadable`, and return a tensor of two counts.

        They are the number of batches whose loss is not finite, and the number of items.
        """
        # Only the engine's forward pass at stage 3 runs collectives.
        needs_dummies = self._engine.config.stage == 3 and instead is None
        non_finite_batches = torch.zeros(1, dtype=torch.float64, device=self._engine.device)
        items = 0
        for step in steps:
            unreadable.extend(step.unreadable)
            batches = [batch for batch in step.batches if needs_dummies or not batch.is_dummy]
            while batches:
                batch = batches.pop(0)
                output = self._forward(batch, totals, instead, may_fail=splitter is not None)
                if output is None and splitter:
                    free_memory()
                    batches += splitter.halves(batch, unreadable)
                elif output is not None and not batch.is_dummy:
                    non_finite_batches += ~output.loss.isfinite()
                    items += len(batch.keys)
            self._after_batch()
        return torch.cat([non_finite_batches, torch.full_like(non_finite_batches, items)])

    def _forward(
        self, batch: Batch, totals: DeviceTotals, instead: Forward | None, *, may_fail: bool
    ) -> ModelOutput | None:
        """Run one validation batch, and return the model's output.

        Return None on out-of-memory if `may_fail` is set.
        """
        try:
            with self._runner.running(batch):
                return self._runner.forward(batch, totals, instead)
        except OutOfMemory:
            if not may_fail:
                raise
        self._engine.abandon_step()
        return None
