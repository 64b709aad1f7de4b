"""The training loop."""

import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from ds_train import distributed
from ds_train import log as logs
from ds_train.checkpoint import summary
from ds_train.checkpoint.folder import NEWEST, Assets, RunFolder
from ds_train.checkpoint.ledger import Scores, finite_scores, first_set
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import Settings
from ds_train.data.audio import FRAMES_PER_SECOND
from ds_train.data.bad_data import BadData
from ds_train.data.batches import Window
from ds_train.data.feed import Feeds
from ds_train.engine import runtime
from ds_train.engine.engine import Engine
from ds_train.errors import RunError
from ds_train.hooks.base import Hook, Hooks
from ds_train.hooks.events import EpochReport, Run, RunResult, StepReport
from ds_train.log import log
from ds_train.loop.decoding import Decoding
from ds_train.loop.saving import Saver
from ds_train.loop.state import Due, RunState
from ds_train.loop.step import StepOutcome, Stepper
from ds_train.loop.stopping import StopRequest
from ds_train.loop.validation import Validator
from ds_train.loop.watchdog import Watchdog

MAX_SKIPPED_IN_A_ROW = 50


class Trainer:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        state: RunState,
        settings: Settings,
        feeds: Feeds,
        hooks: Sequence[Hook] = (),
        decoding: Decoding | None = None,
    ) -> None:
        self.engine, self.folder, self.state, self.feeds = engine, folder, state, feeds
        self.settings = train = settings.train_conf
        self.signal: int | None = None
        self.run = Run(engine.model, folder.path, train.max_epoch, feeds.slices, state.progress)
        self.hooks = Hooks(hooks, self.run)
        self.watchdog = Watchdog(folder.path, train.timeout)
        self.saver = Saver(folder, engine, train, self.hooks)
        self._stop = StopRequest()
        self._stepper = Stepper(engine, self.watchdog, equal_weights=train.loss_weighting == "equal")
        self._bad_data = BadData(folder.path, settings.dataset_conf.max_bad_fraction)
        self.validator = Validator(self._stepper, feeds.validation, self._bad_data, decoding)
        self._skipped_in_a_row = 0
        self._shows_average = False

    def fit(self, assets: Assets) -> RunResult:
        if not self.has_work() and self.state.due == Due() and not self.saver.needs_average():
            log.info("the run is already finished; raise train_conf.max_epoch to carry on")
            return self._result()
        with self.running(assets), self.watchdog.watching():
            self.settle()
            at, feed = self.state.progress, self.feeds.training
            if feed and self.has_work():
                with closing(
                    feed.windows(at.epoch, at.data_slice, at.batches_done, self.settings.max_epoch)
                ) as windows:
                    self.train(windows)
            return self.finish()

    def train(self, windows: Iterable[Window]) -> None:
        self.engine.model.train()
        asked = time.perf_counter()
        for window in windows:
            self._step(window, waited=time.perf_counter() - asked)
            if self.signal:
                log.info(f"stopping on request after step {self.state.progress.step}; run the same command to carry on")
                self.save(scores=None)
                return
            self.settle()
            if self.state.has_plateaued(self.settings):
                log.info(
                    f"stopping early: no better {self.state.plateau.metric} for {self.state.plateau.epochs} epochs"
                )
                return
            asked = time.perf_counter()

    def settle(self) -> None:
        """Do what the last step made due."""
        due = self.state.due
        scores = self.validate() if due.validation else {}
        if due.validation and self.state.progress.step == 0:
            self.state.start_scores = scores
        if due.epoch_end:
            self.end_epoch(scores)
        elif due.slice_end:
            self.state.end_slice()
        self.state.due = Due()
        self.run.progress = self.state.progress
        if due.save:
            self.save(scores)

    def validate(self) -> Scores:
        self.hooks.emit("before_validation")
        stats = {}
        for report in self.validator.reports():
            self.hooks.emit("after_validation", report)
            stats[report.set_name] = report.stats
        if self.settings.reset_gpu_cache:
            runtime.empty_cache()
        return finite_scores(stats)

    def end_epoch(self, scores: Scores) -> None:
        self.hooks.emit("after_epoch", EpochReport(self.state.epoch_totals.means(), scores))
        if scores:
            metric = self.settings.avg_keep_nbest_models_type if self.settings.ranks_by_error_rate else "loss"
            self.state.plateau = self.state.plateau.after(metric, first_set(scores).get(metric))
        self.state.end_epoch()
        self.run.progress = self.state.progress

    def save(self, scores: Scores | None) -> None:
        with self.watchdog.patient():
            self.saver.save(self.state, scores)

    def finish(self) -> RunResult:
        with self.watchdog.patient():
            self.saver.wait()
            if not self.signal and self.saver.needs_average():
                self.saver.save_average(self._score)
            result = self._result()
            self.hooks.emit("after_train", result)
        return result

    def last_weights(self) -> Weights:
        """Collective: those of the last step, on every rank."""
        weights = self.engine.full_weights(on_every_rank=True)
        return weights | load_weights(self.folder.path / NEWEST) if self._shows_average else weights

    def has_work(self) -> bool:
        return self.state.progress.epoch < self.settings.max_epoch and not self.state.has_plateaued(self.settings)

    @contextmanager
    def running(self, assets: Assets) -> Iterator[None]:
        """Everything that writes to the output folder happens in here."""
        with ExitStack() as stack:
            stack.enter_context(self._stop.listening())
            logs.write_to(self.folder.path / "train.log")
            stack.callback(self.hooks.close)
            stack.callback(self.saver.close)
            with distributed.together():
                if distributed.is_master():
                    self.folder.add_assets(assets)
                    self._bad_data.write(item for corpus in self.feeds.corpora for item in corpus.filtered_out())
                self.hooks.load_state_dict(self.state.hooks)
                self.hooks.emit("before_train")
            self.folder.ledger = distributed.from_master(self.folder.ledger)
            try:
                yield
            except RunError as error:
                log.error(str(error), extra=logs.FILE_ONLY)
                raise

    def _step(self, window: Window, waited: float) -> None:
        state, began, lr = self.state, time.perf_counter(), self.engine.schedule.lr
        if state.progress.step_in_epoch == 0:
            self.hooks.emit("before_epoch")
        self.hooks.emit("before_step", step=state.progress.step + 1)
        outcome = self._stepper.run(
            window, lambda: (self._stop.interrupted, self._stop.terminated, self.saver.has_committed)
        )
        state.take_step(window, outcome.totals, self.settings)
        self.run.progress = state.progress
        interrupted, terminated, committed = outcome.flags
        self.signal = signal.SIGINT if interrupted else signal.SIGTERM if terminated else None
        if committed:
            self.saver.wait()
        if outcome.unreadable and self.feeds.training:
            unreadable = [item for part in distributed.gather(window.unreadable) for item in part]
            self._bad_data.report(self.feeds.training.corpus, unreadable)
        self._count_skips(outcome)
        report = StepReport(
            stats=outcome.totals.means(),
            rank_stats=outcome.mine.means(),
            slice_stats=state.slice_totals.means(),
            lr=lr,
            grad_norm=outcome.update.grad_norm,
            loss_scale=self.engine.scaling.scale,
            applied=outcome.update.applied,
            utterances=outcome.utterances,
            audio_seconds=outcome.frames / FRAMES_PER_SECOND,
            seconds={"data_load": waited, **outcome.seconds, "total_time": waited + time.perf_counter() - began},
            slice_batches=window.span.slice_batches,
            is_logged=window.span.ends_epoch or state.has_passed(self.settings.log_interval, window),
        )
        self.hooks.emit("after_step", report, step=state.progress.step)

    def _count_skips(self, outcome: StepOutcome) -> None:
        self._skipped_in_a_row = 0 if outcome.update.applied else self._skipped_in_a_row + 1
        if outcome.skip_reason:
            say = log.info if outcome.is_routine_overflow else log.warning
            say(f"step {self.state.progress.step} is skipped: {outcome.skip_reason}")
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row were skipped, so the model is not learning. The last "
                "checkpoint stands. Look at the batches named above, or lower optim_conf.lr."
            )

    def _score(self, weights: Weights) -> Scores:
        """Of other weights than the live ones. This ends training."""
        self._shows_average = True
        self.engine.show_weights(weights)
        return finite_scores({report.set_name: report.stats for report in self.validator.reports(weights)})

    def _result(self) -> RunResult:
        ledger = self.folder.ledger
        name, scores = summary.recommended(ledger)
        weights = self.folder.path / name if name else None
        if weights and not self.signal:
            log.info("\n".join(["", *summary.table_lines(summary.score_table(ledger)), f"use {weights}"]))
            for setback in summary.setbacks(ledger):
                log.warning(setback)
        return RunResult(self.folder.path, weights, scores, self.state.progress.step, self.signal)
