"""Detects what has changed since a checkpoint. A different model is an error, and different data is a warning."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ds_train.checkpoint.ledger import Ledger, is_same_decoding
from ds_train.checkpoint.weights import Weights
from ds_train.metrics.totals import Totals
from ds_train.resume.state import Fingerprints, Plateau, RunState
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_HOW_TO_START_ANEW = "To start from its weights, choose a new output_dir and set init_param."


def require_same_model(model: nn.Module, saved: Weights, source: Path) -> None:
    """Raise a UserError if the model's tensor names or shapes differ from those saved in `source`.

    A single file, unlike a sharded checkpoint, may lack frozen parameters and buffers.
    """
    state = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    may_lack_frozen = not source.is_dir()  # shards always hold every tensor; see `effective_save_name_excludes`

    changes = []
    for name, value in saved.items():
        if isinstance(value, torch.Tensor) and name not in tensors:
            changes.append(f"{name} is gone")
    for name, tensor in tensors.items():
        if name not in saved:
            if tensor.requires_grad or not may_lack_frozen:
                changes.append(f"{name} is new")
        elif saved[name].shape != tensor.shape:
            changes.append(f"{name} was {tuple(saved[name].shape)} and is now {tuple(tensor.shape)}")

    if changes:
        raise UserError(
            f"the model is not the one in {source}: {changes[0]} ({len(changes)} tensors differ). {_HOW_TO_START_ANEW}"
        )


def require_same_vocabulary(then: Fingerprints, now: Fingerprints, source: Path) -> None:
    """Raise a UserError if the token list differs from the one that the checkpoint was trained with."""
    if then.vocabulary and then.vocabulary != now.vocabulary:
        raise UserError(f"the token list is not the one that {source} was trained with. {_HOW_TO_START_ANEW}")


def adapt_to_changed_scoring(state: RunState, ledger: Ledger, now: Fingerprints) -> None:
    """Reset early stopping and the starting scores, with a warning, if the validation set or its decoding changed.

    While the ledger's ranking is still valid, the state takes the starting scores from the ledger.
    """
    then = state.fingerprints
    state_is_valid = not then.validation or (
        then.validation == now.validation and is_same_decoding(then.decoding, now.decoding)
    )
    ranking_is_valid = state_is_valid
    if ledger.checkpoints:  # the checkpoints may have been scored again since the state was saved
        ranking_is_valid = ledger.is_scored_as(now.validation, now.decoding)

    if not (state_is_valid and ranking_is_valid):
        state.plateau = Plateau()
        state.start_scores = {}
    if ranking_is_valid:
        state.start_scores = ledger.start_scores or state.start_scores
        return
    what = "the validation set has changed"
    if (ledger.scored_on or then.validation) == now.validation:
        what = "the decoding or the scoring of the validation set has changed"
    log.warning(
        f"{what} since the checkpoint, so ranking and early stopping begin anew. Earlier model.pt.ep* files stay. "
        "They are scored again if the run has no steps left, and otherwise leave the ranking."
    )


def adapt_to_changed_plan(state: RunState, now: Fingerprints, slices: int) -> None:
    """Restart the current data slice if the batch plan has changed, since the saved position no longer applies.

    The slice is not restarted if the checkpoint is at an epoch's end. Warn of the change, if the checkpoint recorded a
    plan.
    """
    if state.fingerprints.plan == now.plan:
        return
    if state.fingerprints.plan:
        _warn_of_changed_plan(state)
    if not state.due.epoch_end:
        _restart_slice(state, slices)


def _warn_of_changed_plan(state: RunState) -> None:
    """Warn that the training data, the batching or the seed has changed since the checkpoint."""
    message = "the training data, the batching or the seed has changed since the checkpoint"
    if state.progress.batches_done:
        message += f"; epoch {state.progress.epoch + 1} starts its data slice again"
    log.warning(message)


def _restart_slice(state: RunState, slices: int) -> None:
    """Move the run's position back to the first batch of its current data slice."""
    data_slice = min(state.progress.data_slice, slices - 1)
    state.progress = replace(state.progress, data_slice=data_slice, batches_done=0)
    state.due = replace(state.due, slice_end=False)
    state.slice_totals = Totals()
