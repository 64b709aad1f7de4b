"""The training loop."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ds_train import distributed
from ds_train.checkpoint.folder import NEWEST, Assets, RunFolder
from ds_train.checkpoint.ledger import Provenance, Scores, SettingsRecord, StartRecord, finite_scores, first_set
from ds_train.checkpoint.weights import LibraryWeights, Weights, load_weights
from ds_train.config.settings import Settings
from ds_train.data.bad_data import BadDataLog
from ds_train.data.batches import StepBatches
from ds_train.data.dataset import LENGTH_PER_SECOND
from ds_train.data.loaders import Loaders
from ds_train.data.step_reader import StepReader
from ds_train.engine import runtime
from ds_train.engine.engine import Engine
from ds_train.engine.live_weights import WeightSnapshot
from ds_train.hooks.base import Hook, Hooks
from ds_train.hooks.events import EpochReport, Run, RunResult, StepReport
from ds_train.hooks.status import StatusKeeper
from ds_train.loop.batch_runner import BatchRunner
from ds_train.loop.blender import Blender
from ds_train.loop.ending import Ending, print_summary
from ds_train.loop.rescoring import Rescorer
from ds_train.loop.saving import Saver
from ds_train.loop.splitting import BatchSplitter
from ds_train.loop.step import Skip, StepFlags, StepOutcome, run_step
from ds_train.loop.stopping import Stopped, StopRequest, stop_signal
from ds_train.loop.validation import Decoder, Validator
from ds_train.loop.watchdog import Watchdog
from ds_train.metrics.stats import ACCURACY, LOSS, STANDARD_METRICS
from ds_train.model.compiling import CompiledBlocks
from ds_train.model.graphs.model_graphs import ModelGraphs
from ds_train.monitoring import status, summary
from ds_train.resume.repairing import copy_recommended_weights, repair_folder
from ds_train.resume.state import PendingWork, Plateau, RunState
from ds_train.utils import log as logs
from ds_train.utils.errors import RunError, UserError
from ds_train.utils.log import log
from ds_train.utils.signals import OUT_OF_TIME
from ds_train.utils.text import counted

MAX_SKIPPED_IN_A_ROW = 50


class Trainer:
    """Runs training steps, and validates and saves when those are due. `startup.open_trainer` builds it.

    Recipes and `ds_train.train` call `fit`, and `legacy.Trainer` calls its parts one by one. All ranks must call the
    same methods in the same order.
    """

    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        state: RunState,
        settings: Settings,
        loaders: Loaders,
        hooks: Sequence[Hook],
        decoder: Decoder | None,
        assets: Assets,
        *,
        splits: bool,
        compiled: CompiledBlocks,
        graphs: ModelGraphs,
        library_weights: LibraryWeights | None,
        provenance: Provenance | None,
        record: SettingsRecord | None,
        rescorer: Rescorer,
        blender: Blender | None,
        began: float,
    ) -> None:
        """Connect the parts of a run.

        With `splits`, a batch that runs out of memory is run again in halves. `began` is the time on the monotonic
        clock from which `max_hours` counts.
        """
        self.engine = engine
        self.folder = folder
        self.state = state
        self.train_conf = settings.train_conf
        self.signal: int | None = None  # the one that stopped the run
        self._loaders = loaders
        self._assets = assets
        self._compiled = compiled
        self._graphs = graphs
        self._library_weights = library_weights
        self._start = record.start if record else StartRecord()
        self._stop_request = StopRequest()
        self._deadline = began + 3600 * (self.train_conf.max_hours or math.inf)
        self._first_step = state.progress.step
        self._skipped_in_a_row = 0

        epochs = self.train_conf.max_epoch
        if loaders.training:
            epochs = self.train_conf.total_epochs(loaders.training.steps_per_epoch)
        self.run = Run(engine.model, folder.path, epochs, loaders.slices, state.progress, self.train_conf.max_steps)
        self._status = StatusKeeper(folder.path)
        self.hooks = Hooks([self._status, *hooks], self.run)
        self.watchdog = Watchdog(folder.path, self.train_conf.timeout)
        distributed.extend_timeouts(self.watchdog.longest_wait)
        self.saver = Saver(folder, engine, self.train_conf, self.hooks, library_weights, provenance, record)
        self._runner = BatchRunner(engine, self.watchdog, equal_weights=self.train_conf.loss_weighting == "equal")
        self._bad_data = BadDataLog(folder.path, settings.dataset_conf.max_bad_fraction)

        def splitter_for(reader: StepReader) -> BatchSplitter | None:
            return BatchSplitter(reader, settings.dataset_conf, state) if splits else None

        self._splitter = splitter_for(loaders.training.reader) if loaders.training else None
        self.validator = Validator(
            self._runner, loaders.validation, self._bad_data, decoder, self._stop_request, splitter_for
        )
        self._ending = Ending(engine, self.saver, rescorer, blender, self.validator, self._stop_request)

    def fit(self) -> RunResult:
        """Train until the run is finished or asked to stop, make the final weight files, and return the result."""
        self._repair_folder()
        self._schedule_final_checkpoint()
        if self._is_finished():
            limit = self.state.limit_reached(self.train_conf)
            log.info(f"the run is already finished; raise train_conf.{limit} to continue")
            self._copy_recommended_weights()
            self.hooks.load_state_dict(self.state.hooks)
            self.hooks.close_unused()
            if distributed.is_master():
                status.note_already_finished(self.folder.path)
            return self._summarize()

        with self.running(), self.watchdog.watching():
            self._check_ranking_stat()
            self._run_pending_work()
            if self._loaders.training and self._has_steps_left() and not self.signal:
                progress = self.state.progress
                steps = self._loaders.training.steps(
                    self.train_conf.epoch_limit, progress.epoch, progress.data_slice, progress.batches_done
                )
                with closing(steps):
                    self.train(steps)
            return self._finish()

    def train(self, steps: Iterable[StepBatches]) -> None:
        """Run these steps, validating and saving when due, until they end, a limit is reached or a signal arrives."""
        if self.train_conf.is_last_step(self.state.progress.step):  # a caller's own loop may continue past `max_steps`
            return
        self.saver.forget_average()
        self.engine.model.train()
        waiting_since = time.perf_counter()
        for step in steps:
            self._take_step(step, data_seconds=time.perf_counter() - waiting_since)
            if self.signal:
                self._save_and_stop()
                return

            self._run_pending_work()
            if self.signal or self.train_conf.is_last_step(self.state.progress.step):
                return
            if self.state.has_plateaued(self.train_conf):
                plateau = self.state.plateau
                log.info(f"stopping early: {plateau.metric} has not improved for {counted(plateau.epochs, 'epoch')}")
                return
            waiting_since = time.perf_counter()

    def validate(self) -> Scores:
        """Score the model on every validation set, and return the scores.

        If a signal interrupts this, save the run as it was before the validation, set `signal`, and return {}.
        """
        # A resumed run repeats an interrupted validation, so keep the state from before it. A hook may swap weights.
        hook_states = self.hooks.snapshot()
        weights = None
        if self.hooks.may_swap_weights():
            weights = WeightSnapshot(self.engine.model)

        self.hooks.emit("before_validation")
        stats_by_set = {}
        try:
            for report in self.validator.reports(are_initial=self.state.progress.step == 0):
                self.hooks.emit("after_validation", report)
                stats_by_set[report.set_name] = report.stats
        except Stopped as stop:
            self.signal = stop.signal
        if self.signal:
            if weights is not None:
                weights.restore()
            self._save_and_stop(hook_states)
            return {}
        if self.train_conf.reset_gpu_cache:
            runtime.empty_cache()
        return finite_scores(stats_by_set)

    def end_epoch(self, scores: Scores) -> None:
        """Emit `after_epoch`, update the state of early stopping, and move on to the next epoch."""
        self.hooks.emit("after_epoch", EpochReport(self.state.epoch_totals.means(), scores))
        if scores:
            self.state.plateau = self.state.plateau.after_epoch(*self._score_for_early_stopping(scores))
        self.state.end_epoch()
        self.run.progress = self.state.progress

    def save(self, scores: Scores | None, hook_states: dict[str, Any] | None = None) -> None:
        """Save a checkpoint. If `scores` is None, save only the state for resuming, and no weight file."""
        with self.watchdog.patient():
            self.saver.save(self.state, scores, hook_states)

    def last_weights(self) -> Weights:
        """Return the full weights of the last training step, on every rank."""
        weights = self.engine.gather_weights(on_every_rank=True)
        if self._ending.has_replaced_weights:
            weights |= load_weights(self.folder.path / NEWEST)
        return weights

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set up signal handling, train.log, the status file and the hooks for the block, and close them after it.

        Training must write to the output folder only inside this block.
        """
        with ExitStack() as cleanup:
            cleanup.enter_context(self._stop_request.listening())
            logs.write_to(self.folder.path / "train.log")
            cleanup.enter_context(self._status.tracking(self._final_state))
            cleanup.callback(self.hooks.close)
            cleanup.callback(self.saver.close)

            with distributed.together():
                if distributed.is_master():
                    self.folder.add_assets(self._assets)
                    self._bad_data.write(item for corpus in self._loaders.corpora for item in corpus.filtered_out())
                self.hooks.load_state_dict(self.state.hooks)
                self.hooks.emit("before_train")
                self.hooks.check_states()
            self.folder.ledger = distributed.from_master(self.folder.ledger)

            try:
                yield
            except RunError as error:
                log.error(str(error), extra=logs.FILE_ONLY)
                raise

    # Before the first step

    def _repair_folder(self) -> None:
        """Repair the output folder, and restart early stopping if the ranking stat's direction has changed."""
        was_higher_better = self.folder.ledger.higher_is_better
        repair_folder(self.folder, self._assets, self.train_conf, self._library_weights, self._start)
        if self.folder.ledger.higher_is_better != was_higher_better:
            self.state.plateau = Plateau()

    def _schedule_final_checkpoint(self) -> None:
        """Schedule a validation and a save if the run is at its last step, and that step has no weight file.

        This happens when `max_steps` is lowered to finish a run that a signal had stopped.
        """
        step = self.state.progress.step
        is_ranked = any(entry.step == step for entry in self.folder.ledger.checkpoints)
        if self.train_conf.is_last_step(step) and not is_ranked:
            self.state.due = replace(self.state.due, validation=True, save=True)

    def _check_ranking_stat(self) -> None:
        """Raise a UserError if checkpoints are ranked by a custom stat that the model does not report.

        A misspelt name would otherwise be noticed only at the first save. Also raise if the run has no checkpoint yet,
        and does not know whether higher is better. For a standard stat, only warn of a conflicting `higher_is_better`.
        """
        conf = self.train_conf
        stat = conf.avg_keep_nbest_models_type
        if not conf.ranks_by_own_stat:
            if conf.higher_is_better not in (None, STANDARD_METRICS[stat].higher_is_better):
                log.warning(f"train_conf.higher_is_better is ignored: it is for a stat of the model's own, not {stat}")
            return
        with suppress(Stopped):  # the stop request stays set, and is handled after the next batch
            self.validator.require_stat(stat)
        if conf.own_stat_direction is None and not self.folder.ledger.checkpoints:
            raise UserError(
                f"the name {stat} does not say whether more or less of it is better. "
                "Set train_conf.higher_is_better to true or false."
            )

    # A step, and what follows it

    def _take_step(self, step: StepBatches, data_seconds: float) -> None:
        """Run one optimizer step between its two hook events, and record it in the run's state."""
        state = self.state
        began = time.perf_counter()
        lr = self.engine.schedule.lr  # read before the step advances the schedule
        self._stop_request.deadline = self._deadline  # set only now, so that every start takes at least one step
        if state.progress.step_in_epoch == 0:  # no batch of this epoch has run
            self.hooks.emit("before_epoch")
        self.hooks.emit("before_step", step=state.progress.step + 1)

        outcome = run_step(self._runner, step, self._read_flags, self._splitter)

        state.record_step(step, outcome.totals, self.train_conf)
        self.run.progress = state.progress
        self._act_on_flags(outcome.counts.flags)
        if outcome.counts.unreadable and self._loaders.training:
            self._bad_data.report(self._loaders.training.corpus, distributed.all_gather_lists(outcome.unreadable))
        self._count_skips(outcome.skip)

        total_seconds = data_seconds + time.perf_counter() - began
        seconds = {"data_load": data_seconds, **outcome.seconds, "total_time": total_seconds}
        self.hooks.emit("after_step", self._step_report(step, outcome, lr, seconds), step=state.progress.step)

    def _read_flags(self) -> StepFlags:
        """Return this rank's flags for the step's all-reduce, such as stop requests and a finished save."""
        return StepFlags(
            interrupted=self._stop_request.interrupted,
            terminated=self._stop_request.terminated,
            out_of_time=self._stop_request.out_of_time,
            save_committed=self.saver.has_committed,
            compiling_failed=bool(self._compiled.failure),
            missed_a_graph=self._graphs.has_new_miss,
        )

    def _act_on_flags(self, flags: StepFlags) -> None:
        """Handle the flags of all ranks: note a stop signal, complete a save, or report a lost speed-up."""
        self.signal = stop_signal(flags.interrupted, flags.terminated, flags.out_of_time)
        if flags.save_committed:
            self.saver.wait()
        if flags.compiling_failed:
            self._compiled.give_up()
        if flags.missed_a_graph:
            self._graphs.warn_of_miss()

    def _count_skips(self, skip: Skip | None) -> None:
        """Count and log a skipped step, or reset the count. Raise a RunError at `MAX_SKIPPED_IN_A_ROW` in a row."""
        if skip is None:
            self._skipped_in_a_row = 0
            return
        message = f"step {self.state.progress.step} is skipped: {skip.reason}"
        if skip.is_routine:
            log.info(message)
        else:
            log.warning(message)

        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row were skipped, so the model is not learning. The last "
                "checkpoint is intact. Check the batches named above, or lower optim_conf.lr."
            )

    def _step_report(self, step: StepBatches, outcome: StepOutcome, lr: float, seconds: dict[str, float]) -> StepReport:
        """Build the report that `after_step` hooks receive."""
        return StepReport(
            stats=outcome.totals.means(),
            rank_stats=outcome.rank_totals.means(),
            slice_stats=self.state.slice_totals.means(),
            lr=lr,
            grad_norm=outcome.update.grad_norm,
            loss_scale=self.engine.loss_scaler.scale,
            applied=outcome.update.applied,
            utterances=outcome.counts.items,
            audio_seconds=outcome.counts.length / LENGTH_PER_SECOND,
            seconds=seconds,
            slice_batches=step.position.slice_batches,
            is_logged=step.position.ends_epoch or self.state.reached_interval(self.train_conf.log_interval, step),
        )

    def _run_pending_work(self) -> None:
        """Validate, end the data slice or the epoch, and save, in that order, each only if it is due."""
        state = self.state
        pending = state.due
        scores: Scores = {}
        if pending.validation:
            scores = self.validate()
            if self.signal:
                return
            if state.progress.step == 0:
                state.start_scores = scores

        if pending.epoch_end:
            self.end_epoch(scores)
        elif pending.slice_end:
            state.end_slice()
        state.due = PendingWork()
        self.run.progress = state.progress

        if pending.save:
            self.save(scores)

    def _score_for_early_stopping(self, scores: Scores) -> tuple[str, float | None]:
        """Return the name and value of the stat that early stopping minimizes. The value is None if missing.

        The stat is the ranking stat, but the loss if that is not reported or, as in FunASR, is the accuracy. If higher
        is better, the value is negated and the name starts with "(higher)".
        """
        stats = first_set(scores)
        stat = self.train_conf.avg_keep_nbest_models_type
        if stat == ACCURACY.name or stat not in stats:
            stat = LOSS.name
        value = stats.get(stat)
        if value is not None and stat != LOSS.name and self.train_conf.own_stat_is_higher_better:
            return f"(higher) {stat}", -value  # a new name resets the best value so far
        return stat, value

    # The end of a run

    def _save_and_stop(self, hook_states: dict[str, Any] | None = None) -> None:
        """Log that the run is stopping, and save its state for resuming if it has taken a step since this start."""
        step = self.state.progress.step
        log.info(f"{self._stop_message()} after step {step}; run the same command to continue")
        # Before the first step there is nothing to lose, and a checkpoint would tie a new run to its initial weights.
        if step > self._first_step:
            self.save(None, hook_states)

    def _stop_message(self) -> str:
        """Return the start of the log line that says why the run is stopping."""
        if self.signal == OUT_OF_TIME:
            return f"stopping at train_conf.max_hours={self.train_conf.max_hours:g}"
        return "stopping on request"

    def _has_steps_left(self) -> bool:
        """Return whether the run has reached neither `max_epoch` nor `max_steps`, and has not stopped early."""
        return self.state.limit_reached(self.train_conf) is None

    def _final_state(self) -> status.State:
        """Return "finished", or "stopped" if there was a signal or steps are left.

        Steps are also left if a caller's own loop closes the trainer early.
        """
        return "stopped" if self.signal or self._has_steps_left() else "finished"

    def _is_finished(self) -> bool:
        """Return whether nothing is left to do: no step, validation, save, rescoring, average or blend."""
        has_pending_work = self.state.due != PendingWork()
        return not (self._has_steps_left() or has_pending_work or self._ending.next_work())

    def _finish(self) -> RunResult:
        """Complete the last save, make the final weights unless stopped, emit `after_train`, and return the result."""
        with self.watchdog.patient():
            self.saver.wait()
            if not self.signal:
                self._make_final_weights()
            self._stop_request.deadline = math.inf  # there is nothing left to stop
            result = self._summarize()
            self.hooks.emit("after_train", result)
            # A signal that came too late to cut anything short must still end the script that called us.
            return replace(result, signal=self.signal or self._stop_request.agreed_signal())

    def _make_final_weights(self) -> None:
        """Rescore outdated checkpoints, and write the average, the blend and the copy such as model.safetensors.

        A stop request interrupts this, and sets `signal`.
        """
        try:
            self._ending.run()
            self._copy_recommended_weights()
        except Stopped as stop:
            self.signal = stop.signal
            unfinished = self._ending.next_work()
            log.info(f"{self._stop_message()} before the {unfinished} is made; run the same command to finish")

    def _copy_recommended_weights(self) -> None:
        """Update the copy in the model library's format, such as model.safetensors, to the recommended checkpoint."""
        if self._library_weights is None:
            return
        with distributed.together():
            if distributed.is_master():
                copy_recommended_weights(self.folder, self._library_weights)
        self.folder.ledger = distributed.from_master(self.folder.ledger)

    def _summarize(self) -> RunResult:
        """Return the run's result, and log the closing summary unless the run was stopped."""
        name, scores = summary.recommended(self.folder.ledger)
        weights = self.folder.path / name if name else None
        if name and not self.signal:
            print_summary(self.folder, name)
        return RunResult(self.folder.path, weights, scores, self.state.progress.step, self.signal)
