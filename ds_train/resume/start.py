"""Decides what a run starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import SettingsRecord
from ds_train.checkpoint.weights import load_file
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.engine.saved_state import CLIENT_KEY, SavedState
from ds_train.engine.shards import read_shards, with_frozen_weights
from ds_train.model.meta_device import is_on_meta_device, load_weights_into
from ds_train.resume import changes, contradictions, finding, migration, takeover
from ds_train.resume.state import Fingerprints, RunState
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


@dataclass(frozen=True)
class Start:
    """The state for the loop, and for the engine the checkpoint that it came from. A new run has none."""

    state: RunState
    saved: SavedState | None = None
    source: Path | None = None


@dataclass(frozen=True)
class Identity:
    """What this start's command describes, in the terms in which a run stores it."""

    fingerprints: Fingerprints
    former: migration.FormerFingerprints
    record: SettingsRecord | None  # None where the caller's own loop decides what is trained
    labels_of: Callable[[Recipe], dict[str, Any]]  # `SpeechModel.run_defining_settings`
    utterances: int  # of training data; 0 where they are not counted

    def stored_record(self, folder: RunFolder) -> SettingsRecord:
        assert self.record is not None
        return folder.ledger.settings or migration.record_from_stored_recipe(folder, self.record, self.labels_of)

    def require_same_run(self, folder: RunFolder) -> None:
        if self.record and folder.ledger.resume:
            contradictions.require_same_run(self.stored_record(folder), self.record, folder.path)

    def require_nothing_left_to_apply(self, state: RunState, folder: RunFolder, settings: Settings) -> None:
        """Refuse a change for the remaining steps, if the folder's run, which is in that state, has none."""
        limit = state.limit_reached(settings.train_conf)
        if not (limit and self.record and folder.ledger.resume):
            return
        then = self.stored_record(folder)
        if folder.ledger.settings is None and state.fingerprints.plan not in (
            self.fingerprints.plan,
            *self.former.plans,
        ):
            then = migration.with_training_data_noted(then, folder, settings, self.utterances)
        contradictions.require_nothing_left_to_apply(then, self.record, folder.path, limit)

    def foresee_refusal(self, settings: Settings) -> None:
        """Refuse what a start would, from the ledger and the newest weight file alone. For `ds-train check`."""
        folder = RunFolder(settings.output_dir)
        self.require_same_run(folder)
        if folder.ledger.checkpoints and not damage.at_a_glance(folder.locate(NEWEST)):
            stored = load_file(folder.locate(NEWEST)).get(CLIENT_KEY)
            if stored:
                self.require_nothing_left_to_apply(RunState.from_plain_values(stored["run"]), folder, settings)


def find_start(folder: RunFolder, settings: Settings, model: nn.Module, identity: Identity, slices: int) -> Start:
    """Collective. If there is a checkpoint, its weights are loaded into the model.

    The folder's own checkpoints come first, then those that FunASR left in it, and then the one that `resume` names.
    """
    resume = settings.train_conf.resume
    fingerprints = identity.fingerprints
    has_own_checkpoint = bool(folder.ledger.resume)
    funasr_checkpoint = None
    if not has_own_checkpoint:
        funasr_checkpoint = distributed.from_master(takeover.find_checkpoint(folder))
    if resume is False and (has_own_checkpoint or funasr_checkpoint):
        raise UserError(
            f"train_conf.resume=false, but {folder.path} already has checkpoints. "
            "Choose another output_dir, delete this one, or set train_conf.resume=true."
        )

    if has_own_checkpoint:
        source = finding.newest_whole_checkpoint(folder, drop_damaged=True)
    elif funasr_checkpoint:
        source = funasr_checkpoint
    elif isinstance(resume, str):
        source = finding.named_checkpoint(resume)
    else:
        return Start(RunState(fingerprints=fingerprints))

    with distributed.together():
        state, saved = _load(source, model, fingerprints)
        identity.require_same_run(folder)
    if funasr_checkpoint:
        with distributed.together():
            takeover.move_originals(folder)
    if not has_own_checkpoint:
        # Rank and save what came from outside first, so that this folder stands on its own.
        state.due = replace(state.due, validation=True, save=True)
        state.hooks = {}
        state.start_scores = {}

    log.info(f"resuming from {source}: {state.progress.epoch} epochs and {state.progress.step} steps are done")
    with distributed.together():
        _adapt_to_changes(state, folder, settings, identity, slices)
    return Start(state, saved, source)


def _adapt_to_changes(state: RunState, folder: RunFolder, settings: Settings, identity: Identity, slices: int) -> None:
    now = identity.fingerprints
    state.fingerprints = migration.with_current_fingerprints(state.fingerprints, now, identity.former, folder)
    folder.ledger = migration.ledger_with_current_fingerprints(folder, now, identity.former)
    folder.ledger = folder.ledger.with_other_sets(now.other_sets)

    changes.adapt_to_changed_scoring(state, folder.ledger, now)
    if identity.record is None or state.limit_reached(settings.train_conf) is None:
        changes.adapt_to_changed_plan(state, now, slices)
        state.fingerprints = now
        return

    identity.require_nothing_left_to_apply(state, folder, settings)
    state.fingerprints = replace(now, plan=state.fingerprints.plan)  # the position still counts the old batches


def _load(source: Path, model: nn.Module, fingerprints: Fingerprints) -> tuple[RunState, SavedState]:
    hollow = is_on_meta_device(model)
    if source.is_dir():
        saved = read_shards(source, hollow=hollow)
    else:
        saved = takeover.read_single_file(source, model)
        saved = replace(saved, weights=with_frozen_weights(source, saved.weights, hollow=hollow) or saved.weights)
    if CLIENT_KEY not in saved.extras:
        saved = takeover.convert_funasr_state(saved, source)
    state = RunState.from_plain_values(saved.extras[CLIENT_KEY]["run"])

    changes.require_same_model(model, saved.weights, source)
    changes.require_same_vocabulary(state.fingerprints, fingerprints, source)
    load_weights_into(model, saved.weights)
    return state, saved
