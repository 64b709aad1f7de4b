"""Saves. Training pauses while the shards are written; rank 0 then finishes and commits in the background."""

import shutil
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.averaging import write_average
from ds_train.checkpoint.folder import BEST, NEWEST, RunFolder, average_name, checkpoint_name
from ds_train.checkpoint.ledger import SHARDS, Average, Checkpoint, Ledger, ResumePoint, Scores, first_set
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import TrainSettings
from ds_train.engine.engine import Engine
from ds_train.engine.saved import CLIENT_KEY
from ds_train.errors import RunError
from ds_train.hooks.base import Hooks
from ds_train.hooks.events import SaveReport
from ds_train.log import log
from ds_train.loop.state import RunState


@dataclass(frozen=True)
class _Pending:
    report: SaveReport
    commit: Future | None  # rank 0's


class Saver:
    def __init__(self, folder: RunFolder, engine: Engine, settings: TrainSettings, hooks: Hooks) -> None:
        self.folder = folder
        self._engine = engine
        self._settings = settings
        self._hooks = hooks
        self._pending: _Pending | None = None
        self._background = ThreadPoolExecutor(1)
        self._is_on_masters_node = distributed.from_master(socket.gethostname()) == socket.gethostname()
        self._left_out = _left_out(engine.model, settings.effective_save_name_excludes)
        self._told_of_fallback = False

    @property
    def has_committed(self) -> bool:
        """On rank 0: the background work is over, and `wait` will not block."""
        return self._pending is not None and self._pending.commit is not None and self._pending.commit.done()

    def save(self, state: RunState, scores: Scores | None) -> None:
        """Collective. Without scores only shards are saved, so that the ranking is not touched."""
        began = time.perf_counter()
        self.wait()
        self._hooks.emit("before_save")
        point = self._write_shards(state)
        ledger, contents, weights, is_best = self.folder.draft().with_resume_point(point), None, None, False
        if scores is not None:
            ledger, contents = self._ranked(ledger, state, scores), self._contents(state)
            weights, is_best = self.folder.path / ledger.checkpoints[-1].name, ledger.best is ledger.checkpoints[-1]
        commit = self._background.submit(self._commit, ledger, contents) if distributed.is_master() else None
        shards = self.folder.path / SHARDS / point.tag
        self._pending = _Pending(SaveReport(point.step, shards, weights, is_best, time.perf_counter() - began), commit)

    def wait(self) -> None:
        """Collective: see the last save through."""
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._writing():
                if pending.commit is not None:
                    pending.commit.result()
            self.folder.ledger = distributed.from_master(self.folder.ledger)
            self._hooks.emit("after_save", pending.report)

    def close(self) -> None:
        """Also after an error, a save that has begun is finished before the folder is let go."""
        self._background.shutdown()

    def needs_average(self) -> bool:
        ledger, count = self.folder.ledger, self._settings.avg_nbest_model
        wanted = (average_name(count), ledger.choose(count))
        made = (ledger.average.name, ledger.average.sources) if ledger.average else None
        exists = distributed.from_master((self.folder.path / wanted[0]).exists())
        return bool(wanted[1]) and not (made == wanted and exists)

    def save_average(self, score: Callable[[Weights], Scores]) -> None:
        """Collective."""
        folder, count = self.folder, self._settings.avg_nbest_model
        sources, staged = folder.ledger.choose(count), folder.staging / average_name(count)
        with self._writing():
            if distributed.is_master():
                present = [folder.path / name for name in sources if (folder.path / name).exists()]
                if len(present) < len(sources):
                    log.warning(
                        f"only {len(present)} of the best {len(sources)} checkpoints are still in {folder.path}"
                    )
                write_average(present or [folder.path / NEWEST], staged)
        with distributed.together():  # every rank has the file open before the commit moves it
            weights = load_weights(staged)
        scores = score(weights)
        with self._writing():
            if distributed.is_master():
                folder.commit(folder.draft().updated(average=Average(name=staged.name, sources=sources, scores=scores)))
        folder.ledger = distributed.from_master(folder.ledger)

    def _write_shards(self, state: RunState) -> ResumePoint:
        with self._writing():
            hook_states = self._hooks.state_dict()
        state.hooks = {name: value for states in distributed.gather(hook_states) for name, value in states.items()}
        usual = self.folder.path / SHARDS / f"checkpoint-{state.progress.step}"
        taken = [point.tag for point in self.folder.ledger.resume]
        staged = self.folder.staging / SHARDS / distributed.from_master(files.unused_name(usual, taken=taken).name)
        written = self._engine.save(staged, state.as_plain_values())
        with self._writing():
            if written.errors:
                raise written.errors[0]
            if not self._is_on_masters_node:  # rank 0 can flush only what its own node has cached
                for name in written.sizes:
                    files.flush(staged / name)
        sizes = {name: size for part in distributed.gather(written.sizes) for name, size in part.items()}
        return ResumePoint(tag=staged.name, step=state.progress.step, files=sizes)

    def _ranked(self, ledger: Ledger, state: RunState, scores: Scores) -> Ledger:
        at, keep = state.progress, self._settings.keep_nbest_models
        entry = Checkpoint(name=checkpoint_name(at.epoch, at.step_in_epoch), step=at.step, scores=scores)
        ledger = ledger.with_checkpoint(entry, self._metric(scores), keep, state.fingerprints.validation)
        leaves_out_frozen = ledger.leaves_out_frozen or bool(self._left_out)
        return ledger.updated(start_scores=state.start_scores, leaves_out_frozen=leaves_out_frozen)

    def _metric(self, scores: Scores) -> str:
        wanted = self._settings.avg_keep_nbest_models_type
        if wanted in first_set(scores):
            return wanted
        if scores and not self._told_of_fallback:
            log.info(f"the model reports no {wanted}, so checkpoints are ranked by loss")
            self._told_of_fallback = True
        return "loss"

    def _contents(self, state: RunState) -> dict[str, Any]:
        weights = {name: value for name, value in self._engine.full_weights().items() if name not in self._left_out}
        position = replace(RunState(), progress=state.progress, fingerprints=state.fingerprints).as_plain_values()
        ours = {"engine": {"updates": self._engine.schedule.updates}, "run": position}
        return {"state_dict": weights, "epoch": state.progress.epoch, "step": state.progress.step, CLIENT_KEY: ours}

    def _commit(self, ledger: Ledger, contents: dict[str, Any] | None) -> None:
        folder, staging = self.folder, self.folder.staging
        if contents is not None:
            newest, best = ledger.checkpoints[-1], ledger.ranking()[0]
            distributed.save_tensors(contents, staging / newest.name)
            shutil.copyfile(staging / newest.name, staging / NEWEST)
            source = (staging if best is newest else folder.path) / best.name
            if best is newest or (best != folder.ledger.best and source.exists()):
                shutil.copyfile(source, staging / BEST)
            ours = [entry.name for entry in folder.ledger.checkpoints]
            folder.set_aside({newest.name, *(() if ours else (NEWEST, BEST))} - set(ours))
        folder.commit(ledger)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failure on any rank fails all, and gives the space back."""
        try:
            with distributed.together():
                yield
        except RunError as error:
            if distributed.is_master():
                with suppress(OSError):
                    self.folder.reload()
                    self.folder.finish_commit()
            points = self.folder.ledger.resume
            stands = f"The checkpoint of step {points[0].step} is whole" if points else "Nothing was saved before"
            raise RunError(
                f"cannot save to {self.folder.path}: {error}\n  {stands}. Run the same command to carry on."
            ) from error


def _left_out(model: nn.Module, prefixes: list[str]) -> set[str]:
    """Only frozen tensors: an export takes them from the shards, which is right only for what never changes."""
    chosen = [item for item in model.named_parameters(remove_duplicate=False) if item[0].startswith(tuple(prefixes))]
    frozen = {name for name, parameter in chosen if not parameter.requires_grad}
    if trained := [name for name, parameter in chosen if parameter.requires_grad]:
        log.warning(
            f"{len(trained)} tensors in effective_save_name_excludes are trained, so are saved: {trained[0]}, ..."
        )
    if frozen:
        log.info(f"{len(frozen)} frozen tensors are left out of model.pt*; `ds-train export` makes a whole model")
    return frozen
