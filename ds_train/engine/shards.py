"""Reads a run's weights without starting an engine, from its weight files and its DeepSpeed shards."""

from pathlib import Path

from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import SHARDS, DamagedLedger
from ds_train.checkpoint.weights import Weights, load_weights, without_wrapper_prefix
from ds_train.engine.internals.shard_reader import read_shards
from ds_train.engine.saved_state import engine_record
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

__all__ = ["read_shards", "read_whole_weights", "with_frozen_weights"]


def read_whole_weights(folder: Path, name: str) -> Weights:
    """Return all the weights of a named checkpoint in a model folder, which may be a file or a DeepSpeed checkpoint.

    Frozen tensors that a file was saved without are read from the run's DeepSpeed checkpoint.
    """
    run = RunFolder(folder)
    path = run.locate(name)
    if not path.exists():
        names = sorted(file.name for file in folder.glob("model.pt*"))
        raise UserError(f"{folder} has no {name}. It has: {', '.join(names) or 'no weights yet'}")
    if path.is_dir():
        return read_shards(path).weights

    weights = without_wrapper_prefix(load_weights(path))
    run.require_intact_weights(name)
    if not run.ledger.leaves_out_frozen:
        return weights

    lacking = _frozen_weights(run, weights)
    if lacking is None:
        raise UserError(f"{path} was saved without its frozen tensors, and no shards in {folder / SHARDS} hold them")
    return lacking | weights


def with_frozen_weights(path: Path, weights: Weights, *, shapes_only: bool = False) -> Weights | None:
    """Return `weights`, which were read from `path`, plus any frozen tensors that the run left out of that file.

    Return None if the run's ledger is damaged, or if the frozen tensors can no longer be found. `shapes_only` is passed
    to `read_shards`.
    """
    path = path.resolve()
    if not path.name.startswith(NEWEST):
        return weights
    try:
        run = RunFolder(path.parent)
    except DamagedLedger:
        return None
    if not run.ledger.leaves_out_frozen:
        return weights
    lacking = _frozen_weights(run, weights, shapes_only=shapes_only)
    if lacking is None:
        return None
    return lacking | weights


def _frozen_weights(run: RunFolder, weights: Weights, *, shapes_only: bool = False) -> Weights | None:
    """Return the tensors that these weights lack, read from the run's DeepSpeed checkpoints.

    Return None if those are gone or damaged, or if the tensors have been trained since.
    """
    for point in run.ledger.resume:
        path = run.locate(f"{SHARDS}/{point.tag}")
        problem = damage.check_shards(path, point.files.items())
        if problem:
            log.warning(f"{path} is damaged ({problem})")
            continue
        saved = read_shards(path, shapes_only=shapes_only)
        lacking = {name: value for name, value in saved.weights.items() if name not in weights}
        trained_since = lacking.keys() & set(engine_record(saved.extras).get("trained", ()))
        if not trained_since:
            return lacking
    return None
