"""Saves checkpoints. Training pauses while the resume state is written, and rank 0 commits in the background."""

import shutil
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.averaging import write_average
from ds_train.checkpoint.folder import BEST, NEWEST, RunFolder, average_name, checkpoint_name
from ds_train.checkpoint.ledger import (
    SHARDS,
    Average,
    Checkpoint,
    Ledger,
    Provenance,
    ResumePoint,
    Scores,
    SettingsRecord,
    first_set,
)
from ds_train.checkpoint.repair import with_lost_files_marked
from ds_train.checkpoint.weights import LEFT_OUT_KEY, LibraryWeights, Weights, load_weights
from ds_train.config.settings import TrainSettings
from ds_train.engine.engine import Engine
from ds_train.engine.saved_state import CLIENT_KEY
from ds_train.hooks.base import Hooks
from ds_train.hooks.events import SaveReport
from ds_train.metrics.stats import LOSS
from ds_train.monitoring import summary
from ds_train.resume.state import RunState
from ds_train.utils import files
from ds_train.utils.errors import RunError
from ds_train.utils.log import log, warn_once

_SECONDS_BETWEEN_CHECKS = 0.05


@dataclass(frozen=True)
class _UnfinishedSave:
    report: SaveReport
    commit: Future | None  # rank 0's background work


class Saver:
    """Writes a run's checkpoints and its final average. All ranks must call its public methods, except `close`."""

    def __init__(
        self,
        folder: RunFolder,
        engine: Engine,
        settings: TrainSettings,
        hooks: Hooks,
        library_weights: LibraryWeights | None,
        provenance: Provenance | None,
        record: SettingsRecord | None,
    ) -> None:
        self._record = record
        self._provenance = provenance
        self._library_weights = library_weights
        self._folder = folder
        self._engine = engine
        self._settings = settings
        self._hooks = hooks
        self._unfinished: _UnfinishedSave | None = None
        self._background = ThreadPoolExecutor(1)
        self._is_on_masters_node = distributed.from_master(socket.gethostname()) == socket.gethostname()
        self._left_out = _names_to_leave_out(engine.model, settings.effective_save_name_excludes)
        self._has_explained_ranking = False
        self._is_average_cancelled = False

    @property
    def has_committed(self) -> bool:
        """Whether a background save has ended, even with an error, and still needs `wait`. True only on rank 0."""
        if self._unfinished is None or self._unfinished.commit is None:
            return False
        return self._unfinished.commit.done()

    def save(self, state: RunState, scores: Scores | None, hook_states: dict[str, Any] | None = None) -> None:
        """Write the state for resuming, and start rank 0's background thread that writes the weight files and commits.

        If `scores` is None, no weight file is written and the ranking does not change. If `hook_states` is given, it is
        saved in place of the hooks' current states.
        """
        began = time.perf_counter()
        self.wait()
        self._hooks.emit("before_save")

        point = self._write_shards(state, hook_states)
        ledger = self._folder.draft().with_resume_point(point)
        ledger = ledger.updated(
            auto_batch_size=state.auto_batch_size,
            batches_split=state.batches_split,
            fast_by_default=state.fast_by_default,
        )
        ledger = ledger.with_provenance(self._provenance).with_settings(self._record)

        weight_file = None
        all_weights: Weights = {}
        weights_path = None
        is_best = False
        if scores is not None:
            ledger = self._with_ranked_checkpoint(ledger, state, scores)
            all_weights = self._engine.gather_weights()
            weight_file = self._weight_file_contents(state, all_weights)
            newest = ledger.checkpoints[-1]
            weights_path = self._folder.path / newest.name
            is_best = ledger.best is newest

        commit = None
        if distributed.is_master():
            commit = self._background.submit(self._commit, ledger, weight_file, all_weights)
        report = SaveReport(
            step=point.step,
            shards=self._folder.path / SHARDS / point.tag,
            weights=weights_path,
            is_best=is_best,
            pause_seconds=time.perf_counter() - began,
        )
        self._unfinished = _UnfinishedSave(report, commit)

    def wait(self) -> None:
        """Wait until the last save is committed, then give every rank the new ledger and emit `after_save`."""
        save = self._unfinished
        if save is None:
            return
        self._unfinished = None
        with self._failing_together():
            if save.commit is not None:
                save.commit.result()
        self._folder.ledger = distributed.from_master(self._folder.ledger)
        self._hooks.emit("after_save", save.report)

    def close(self) -> None:
        """Wait for the background save to end, and delete any uncommitted files. This is also called after an error."""
        self._background.shutdown()
        if distributed.is_master():
            with suppress(OSError, RunError):
                self._clear_uncommitted()

    def forget_average(self) -> None:
        """Remove an earlier average from the ledger, because training continues.

        Its file stays, and `ds-train average` may now replace it.
        """
        self.wait()
        folder = self._folder
        if folder.ledger.average is None:
            return
        with self._failing_together():
            if distributed.is_master():
                folder.commit(folder.draft().updated(average=None))
        folder.ledger = distributed.from_master(folder.ledger)

    def needs_average(self) -> bool:
        """Return whether the checkpoint average is missing, out of date or damaged. False with nothing to average."""
        count = self._settings.avg_nbest_model
        chosen = self._folder.ledger.choose(count)
        made = self._folder.ledger.average
        if not chosen:
            return False
        if made is None or made.name != average_name(count) or {*made.sources, *made.skipped} != set(chosen):
            return True
        return must_be_remade(self._folder.path / made.name)

    def save_average(self, score: Callable[[Weights], Scores], check_stop: Callable[[], None]) -> None:
        """Average the best checkpoints on rank 0, score the result on all ranks, and commit it."""
        folder = self._folder
        staged = folder.staging / average_name(self._settings.avg_nbest_model)
        average = self._write_average(staged, check_stop)
        if average is None:
            log.warning("there is no average, because the best checkpoints are all missing or damaged")
            return

        scores = summary.scores_of(folder.ledger, average.sources[0]) if len(average.sources) == 1 else {}
        if not scores:  # the average of one checkpoint has been scored already
            with distributed.together():  # every rank has the file open before the commit moves it
                weights = load_weights(staged)
            scores = score(weights)
        average = average.model_copy(update={"scores": scores})

        with self._failing_together():
            if distributed.is_master():
                folder.commit(folder.draft().updated(average=average))
        folder.ledger = distributed.from_master(folder.ledger)

    def _write_average(self, staged: Path, check_stop: Callable[[], None]) -> Average | None:
        """Write the mean of the best checkpoints to `staged`, and return its ledger entry, or None if none is usable.

        Rank 0 writes it in a background thread, so that all ranks can keep checking for a stop request.
        """
        work = None
        if distributed.is_master():
            chosen = self._folder.ledger.choose(self._settings.avg_nbest_model)
            work = self._background.submit(write_average, self._folder, chosen, staged, self._raise_if_cancelled)
        try:
            while not distributed.from_master(work is not None and _wait_briefly(work)):
                check_stop()
        except BaseException:
            self._is_average_cancelled = True
            raise

        average = None
        with self._failing_together():
            if work is not None:
                average = work.result()
        return distributed.from_master(average)

    def _raise_if_cancelled(self) -> None:
        """Raise CancelledError in the averaging thread if the main thread has stopped waiting for it."""
        if self._is_average_cancelled:
            raise CancelledError

    def _write_shards(self, state: RunState, hook_states: dict[str, Any] | None) -> ResumePoint:
        """Write the engine's, the run's and the hooks' state to the staging folder, and return the resume point."""
        if hook_states is None:
            with self._failing_together():
                hook_states = self._hooks.state_dict()
        state.hooks = dict(distributed.all_gather_lists(hook_states.items()))

        staged = self._folder.staging / SHARDS / self._unused_tag(state.progress.step)
        written = self._engine.save(staged, state.as_plain_values())
        with self._failing_together():
            if written.errors:
                raise written.errors[0]
            if not self._is_on_masters_node:  # rank 0 can flush only what its own node has cached
                for name in written.sizes:
                    files.flush(staged / name)

        sizes = dict(distributed.all_gather_lists(written.sizes.items()))
        return ResumePoint(tag=staged.name, step=state.progress.step, files=sizes)

    def _unused_tag(self, step: int) -> str:
        """Return an unused name, such as checkpoint-100, for the folder of this step's DeepSpeed checkpoint.

        A step can be saved twice, for example after a signal, and the earlier folder must stay until the commit.
        """
        usual = self._folder.path / SHARDS / f"checkpoint-{step}"
        taken = [point.tag for point in self._folder.ledger.resume]
        return distributed.from_master(files.unused_name(usual, taken=taken).name)

    def _with_ranked_checkpoint(self, ledger: Ledger, state: RunState, scores: Scores) -> Ledger:
        """Return the ledger with this step's checkpoint added, and those beyond `keep_nbest_models` dropped.

        All ranks must call it.
        """
        progress = state.progress
        name = checkpoint_name(progress.epoch, progress.step_in_epoch)
        if distributed.is_master():
            ledger = with_lost_files_marked(self._folder, ledger)
        ledger = distributed.from_master(ledger).updated(higher_is_better=self._settings.own_stat_is_higher_better)
        ledger = ledger.with_checkpoint(
            Checkpoint(name=name, step=progress.step, scores=scores),
            metric=self._ranking_metric(scores),
            keep=self._settings.keep_nbest_models,
            scored_on=state.fingerprints.validation,
            decoded_as=state.fingerprints.decoding,
        )
        ledger = ledger.updated(other_sets=state.fingerprints.other_sets)
        leaves_out_frozen = ledger.leaves_out_frozen or bool(self._left_out)
        return ledger.updated(start_scores=state.start_scores, leaves_out_frozen=leaves_out_frozen)

    def _ranking_metric(self, scores: Scores) -> str:
        """Return the stat to rank by: the one in the settings if the model reports it, or else the loss."""
        wanted = self._settings.avg_keep_nbest_models_type
        if wanted in first_set(scores):
            return wanted
        if scores and not self._has_explained_ranking:
            log.info(f"the model reports no {wanted}, so checkpoints are ranked by loss")
            self._has_explained_ranking = True
        return LOSS.name

    def _weight_file_contents(self, state: RunState, all_weights: Weights) -> dict[str, Any]:
        """Return the dict to save as a weight file: the weights, and enough progress to resume from it."""
        position = RunState(progress=state.progress, fingerprints=state.fingerprints)
        contents: dict[str, Any] = {
            "state_dict": {name: value for name, value in all_weights.items() if name not in self._left_out},
            "epoch": state.progress.epoch,
            "step": state.progress.step,
            CLIENT_KEY: {"engine": {"updates": self._engine.schedule.updates}, "run": position.as_plain_values()},
        }
        if self._left_out:
            contents[LEFT_OUT_KEY] = sorted(self._left_out)
        return contents

    def _commit(self, ledger: Ledger, weight_file: dict[str, Any] | None, all_weights: Weights) -> None:
        """Write the weight files, if there are any, and commit the ledger.

        This runs in a background thread on rank 0.
        """
        if weight_file is not None:
            self._stage_weight_files(ledger, weight_file)
            if self._library_weights:
                self._library_weights.write(all_weights, self._folder.staging / self._library_weights.name)
            self._set_foreign_files_aside(ledger.checkpoints[-1].name)
        self._folder.commit(ledger)

    def _stage_weight_files(self, ledger: Ledger, weight_file: dict[str, Any]) -> None:
        """Write the new checkpoint and model.pt to the staging folder, and model.pt.best if the best has changed."""
        folder = self._folder
        newest = ledger.checkpoints[-1]
        staged = folder.staging / newest.name
        distributed.save_tensors(weight_file, staged)
        shutil.copyfile(staged, folder.staging / NEWEST)

        best = ledger.ranking()[0]
        if best is newest:
            shutil.copyfile(staged, folder.staging / BEST)
        elif best != folder.ledger.best and not damage.check_tensor_file(folder.path / best.name):
            # An older file has become the best, as when the ranking metric changes.
            shutil.copyfile(folder.path / best.name, folder.staging / BEST)

    def _set_foreign_files_aside(self, newest_name: str) -> None:
        """Rename to `*.orig` any file that this save would overwrite and that the run did not write."""
        ours = {entry.name for entry in self._folder.ledger.checkpoints}
        about_to_be_written = {newest_name}
        if not ours:
            about_to_be_written |= {NEWEST, BEST}
            if self._library_weights:
                about_to_be_written.add(self._library_weights.name)
        self._folder.set_aside(about_to_be_written - ours)

    def _clear_uncommitted(self) -> None:
        """Reload the ledger from disk, move its committed files into place, and delete the other staged files."""
        self._folder.reload()
        self._folder.finish_commit()

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raise a RunError on every rank if the block fails on any, after deleting the uncommitted files."""
        try:
            with distributed.together():
                yield
        except RunError as error:
            if distributed.is_master():
                with suppress(OSError):
                    self._clear_uncommitted()
            points = self._folder.ledger.resume
            last_save = "Nothing was saved before"
            if points:
                last_save = f"The checkpoint of step {points[0].step} is intact"
            raise RunError(
                f"cannot save to {self._folder.path}: {error}\n  {last_save}. Run the same command to continue."
            ) from error


def must_be_remade(path: Path) -> bool:
    """Return whether a weight file is missing or damaged, and warn if so. All ranks must call it."""
    problem = distributed.from_master(damage.check_tensor_file(path) if distributed.is_master() else None)
    if problem:
        warn_once(f"{problem}, and is made again")
    return bool(problem)


def _wait_briefly(work: Future) -> bool:
    """Wait a fraction of a second for the future, and return whether it is done."""
    return bool(wait([work], timeout=_SECONDS_BETWEEN_CHECKS).done)


def _names_to_leave_out(model: nn.Module, prefixes: list[str]) -> set[str]:
    """Return the names of the frozen parameters with these prefixes, which weight files leave out.

    Trained ones are saved anyway, with a warning: an export takes the missing tensors from the DeepSpeed checkpoint,
    which is right only if they never change.
    """
    frozen = set()
    trained = []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not name.startswith(tuple(prefixes)):
            continue
        if parameter.requires_grad:
            trained.append(name)
        else:
            frozen.add(name)
    if trained:
        log.warning(
            f"{len(trained)} tensors in effective_save_name_excludes are not frozen, so they are saved anyway, "
            f"such as {trained[0]}"
        )
    if frozen:
        log.info(f"{len(frozen)} frozen tensors are left out of model.pt*; `ds-train export` adds them back")
    return frozen
