"""Decides which checkpoint a run starts from, loads it, and checks that the command describes the same run."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import SettingsRecord
from ds_train.checkpoint.weights import load_file
from ds_train.engine.saved_state import CLIENT_KEY, SavedState
from ds_train.engine.shards import read_shards, with_frozen_weights
from ds_train.model.meta_device import is_on_meta_device, load_weights_into
from ds_train.resume import changes, contradictions, finding, takeover
from ds_train.resume.identity import Identity
from ds_train.resume.migration import migrate
from ds_train.resume.state import Fingerprints, RunState
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted


@dataclass(frozen=True)
class Start:
    """The state that the loop starts in, and the checkpoint that it came from. A new run has no checkpoint."""

    state: RunState
    saved: SavedState | None = None
    source: Path | None = None
    record: SettingsRecord | None = None  # the settings of the run that the output folder already holds


def find_start(folder: RunFolder, model: nn.Module, identity: Identity) -> Start:
    """Find the checkpoint to resume from, if any, load its weights into the model, and return it with the run's state.

    The folder's own checkpoints come first, then those that FunASR left in it (which are moved to a subfolder), and
    then the one that `train_conf.resume` names. Raise a UserError if the command contradicts the folder's run. All
    ranks must call it.
    """
    resume = identity.settings.train_conf.resume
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
        source = finding.newest_intact_checkpoint(folder, drop_damaged=True)
    elif funasr_checkpoint:
        source = funasr_checkpoint
    elif isinstance(resume, str):
        source = finding.named_checkpoint(resume)
    else:
        return Start(RunState(fingerprints=fingerprints))

    with distributed.together():
        state, saved = _load(source, model, fingerprints)
        record = migrate(folder, state, identity)
        _require_same_run(record, folder, identity)
    if funasr_checkpoint:
        with distributed.together():
            takeover.move_originals(folder)
    if not has_own_checkpoint:
        # Validate and save a checkpoint from elsewhere first, so that this folder no longer depends on it.
        state.due = replace(state.due, validation=True, save=True)
        state.hooks = {}
        state.start_scores = {}

    epochs, steps = counted(state.progress.epoch, "epoch"), counted(state.progress.step, "step")
    log.info(f"resuming from {source}: {epochs} and {steps} are done")
    with distributed.together():
        _adapt_to_changes(state, record, folder, identity)
    return Start(state, saved, source, record)


def check_resumable(identity: Identity) -> None:
    """Raise the UserError that `find_start` would for a changed setting, without changing the output folder.

    This is for `ds-train check`, and reads only the ledger and the newest weight file.
    """
    folder = RunFolder(identity.settings.output_dir)
    state = None
    if folder.ledger.checkpoints and not damage.quick_check(folder.locate(NEWEST)):
        stored = load_file(folder.locate(NEWEST)).get(CLIENT_KEY)
        state = RunState.from_plain_values(stored["run"]) if stored else None
    record = migrate(folder, state, identity)
    _require_same_run(record, folder, identity)
    if state:
        _require_no_change_if_finished(state, record, folder, identity)


def _require_same_run(stored: SettingsRecord | None, folder: RunFolder, identity: Identity) -> None:
    """Raise a UserError if the command changes a setting that defines the folder's run."""
    if stored and identity.record:
        contradictions.require_same_run(stored, identity.record, folder.path)


def _require_no_change_if_finished(
    state: RunState, stored: SettingsRecord | None, folder: RunFolder, identity: Identity
) -> None:
    """Raise a UserError if the command changes how steps are trained, although the run has no steps left."""
    limit = state.limit_reached(identity.settings.train_conf)
    if limit and stored and identity.record:
        contradictions.require_nothing_left_to_apply(stored, identity.record, folder.path, limit)


def _adapt_to_changes(state: RunState, stored: SettingsRecord | None, folder: RunFolder, identity: Identity) -> None:
    """Update a resumed state and the ledger for any data that has changed since the checkpoint.

    Raise a UserError if the run is finished and its training settings or data have changed.
    """
    now = identity.fingerprints
    folder.ledger = folder.ledger.with_other_sets(now.other_sets)
    changes.adapt_to_changed_scoring(state, folder.ledger, now)
    if identity.record is None or state.limit_reached(identity.settings.train_conf) is None:
        changes.adapt_to_changed_plan(state, now, identity.loaders.slices)
        state.fingerprints = now
        return

    _require_no_change_if_finished(state, stored, folder, identity)
    state.fingerprints = replace(now, plan=state.fingerprints.plan)  # the position still counts the old batches


def _load(source: Path, model: nn.Module, fingerprints: Fingerprints) -> tuple[RunState, SavedState]:
    """Read a checkpoint, check that it fits the model, and load its weights.

    Return the run's and the engine's state.
    """
    on_meta_device = is_on_meta_device(model)
    if source.is_dir():
        saved = read_shards(source, shapes_only=on_meta_device)
    else:
        saved = takeover.read_single_file(source, model)
        saved = replace(
            saved, weights=with_frozen_weights(source, saved.weights, shapes_only=on_meta_device) or saved.weights
        )
    if CLIENT_KEY not in saved.extras:
        saved = takeover.convert_funasr_state(saved, source)
    state = RunState.from_plain_values(saved.extras[CLIENT_KEY]["run"])

    changes.require_same_model(model, saved.weights, source)
    changes.require_same_vocabulary(state.fingerprints, fingerprints, source)
    load_weights_into(model, saved.weights)
    return state, saved
