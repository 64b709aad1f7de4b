"""Checks that a caller's model has the weights that the run in an output folder started from.

A script that is run again may draw new random weights, so a hash would not work. Instead the ledger keeps a sketch of
the largest tensors: their size, scale and a few values. A tensor may differ from its sketch only as a new random draw
would, with the same scale and no correlation.
"""

import math
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import StartRecord, TensorSketch
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.data.dataset import evenly_spaced
from ds_train.resume.contradictions import another_run_error
from ds_train.utils.log import log

_TENSORS_SKETCHED = 8
_VALUES_SAMPLED = 64
_ROUNDING = 1e-5
_STANDARD_ERRORS = 8  # two draws of one distribution are practically never this far apart in scale
_CORRELATION_BY_CHANCE = 0.8

# The output folder of each model whose last run failed. The model has that run's weights, perhaps never saved.
_last_folder: WeakKeyDictionary[nn.Module, Path] = WeakKeyDictionary()


def record_first_weights(model: nn.Module, folder: RunFolder) -> StartRecord:
    """Return sketches of a new run's initial weights. For a resumed run, check the model against the stored ones.

    A resumed run's record is empty if the weights pass. Raise a UserError if they are a differently tuned copy of the
    run's start. Unrelated weights only cause a warning and a `difference` in the record, because a script that resumes
    may skip loading its base model. That difference is refused later if the run has no steps left.
    """
    weights = {name: each for name, each in model.named_parameters() if _can_be_sketched(each)}
    largest = sorted(weights, key=lambda name: -weights[name].numel())[:_TENSORS_SKETCHED]
    now = StartRecord(fingerprint="", sketches={name: _sketch(weights[name]) for name in largest})
    record = StartRecord() if folder.ledger.resume else now
    if folder.ledger.resume and folder.ledger.settings and _last_folder.get(model) != folder.path.resolve():
        tuned, unrelated = _contradicting_tensors(folder.ledger.settings.start, now)
        if (tuned or unrelated) and not _is_saved_in(folder, now):
            difference = f"it started from other weights than this model's, such as in {(tuned or unrelated)[0]}"
            if tuned:
                raise another_run_error(folder.path, [difference])
            log.warning(f"the checkpoint in {folder.path} replaces the model's weights: {difference}")
            record = StartRecord(difference=difference)
    _last_folder[model] = folder.path.resolve()
    return record


def note_run_ended(model: nn.Module) -> None:
    """Forget which output folder this model was training in, so that its next run checks its weights again."""
    _last_folder.pop(model, None)


def _can_be_sketched(tensor: object) -> bool:
    """Return whether this is a floating-point tensor that holds values."""
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_floating_point() and tensor.numel() > 0 and not tensor.is_meta


def _sketch(tensor: torch.Tensor) -> TensorSketch:
    """Summarize a tensor by its size, its root mean square and a few evenly spaced values."""
    values = tensor.detach().cpu().float().flatten().nan_to_num(0.0, 0.0, 0.0)
    return TensorSketch(
        size=len(values),
        rms=math.sqrt(values.square().mean(dtype=torch.float64)),
        samples=tuple(values[evenly_spaced(len(values), _VALUES_SAMPLED)].tolist()),
    )


def _contradicting_tensors(then: StartRecord, now: StartRecord) -> tuple[list[str], list[str]]:
    """Return two lists of tensor names: those that look like tuned copies of the start's, and unrelated ones.

    Unrelated ones have another scale, or another constant value. The first list is empty unless it covers over half of
    the sketched elements. Both are empty for the same weights, and for a new random draw of them.
    """
    # A tensor of another name or size means another model altogether, which loading the checkpoint reports.
    pairs = {name: (old, now.sketches[name]) for name, old in then.sketches.items() if name in now.sketches}
    changed = {
        name: (old, new) for name, (old, new) in pairs.items() if old.size == new.size and not _is_equal(old, new)
    }
    unrelated = [name for name, (old, new) in changed.items() if not _could_share_a_distribution(old, new)]
    # Most of a tuned copy correlates with its base. A new draw does so only where it is partly constant.
    tuned = [name for name, (old, new) in changed.items() if _is_correlated(old, new)]
    is_most = sum(then.sketches[name].size for name in tuned) > sum(old.size for old in then.sketches.values()) / 2
    return tuned if is_most else [], unrelated


def _is_equal(one: TensorSketch, other: TensorSketch) -> bool:
    """Return whether two sketches are of the same tensor, apart from rounding."""
    return one.size == other.size and np.allclose(one.samples, other.samples, rtol=0, atol=_ROUNDING * one.rms)


def _could_share_a_distribution(one: TensorSketch, other: TensorSketch) -> bool:
    """Return whether two tensors could be drawn from one distribution: close in scale, and not both constant."""
    if one.size == 1:
        return True
    if len(set(one.samples)) == 1 == len(set(other.samples)):
        return False
    return max(one.rms, other.rms) <= min(one.rms, other.rms) * math.exp(_STANDARD_ERRORS / math.sqrt(one.size))


def _is_correlated(one: TensorSketch, other: TensorSketch) -> bool:
    """Return whether two tensors' values are too alike to be independent draws. Small ones never count."""
    with np.errstate(invalid="ignore"):  # constant samples give NaN
        return one.size >= _VALUES_SAMPLED and np.corrcoef(one.samples, other.samples)[0, 1] > _CORRELATION_BY_CHANCE


def _is_saved_in(folder: RunFolder, start: StartRecord) -> bool:
    """Return whether the sketched weights match one of the run's own weight files, which a script may have loaded."""

    def matches(weights: Weights) -> bool:
        saved = [name for name in start.sketches if name in weights]
        return bool(saved) and all(_is_equal(start.sketches[name], _sketch(weights[name])) for name in saved)

    return any(matches(load_weights(path)) for path in folder.path.glob(f"{NEWEST}*") if not damage.quick_check(path))
