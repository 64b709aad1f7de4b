"""Reads what needs DeepSpeed's shards, without a running engine."""

from pathlib import Path

from ds_train.checkpoint.folder import LEDGER, RunFolder
from ds_train.checkpoint.ledger import SHARDS
from ds_train.checkpoint.weights import Weights, load_weights, without_wrapper_prefix
from ds_train.engine.internals.shard_reader import read_shards
from ds_train.errors import UserError

__all__ = ["read_shards", "read_whole_weights"]


def read_whole_weights(folder: Path, name: str) -> Weights:
    """A weight file of a model folder, with any frozen tensors that it was saved without."""
    run = RunFolder(folder)
    path = run.locate(name)
    if not path.exists():
        names = sorted(file.name for file in folder.glob("model.pt*"))
        raise UserError(f"{folder} has no {name}. It has: {', '.join(names) or 'no weights yet'}")

    if path.is_dir():
        weights = read_shards(path).weights
    else:
        weights = without_wrapper_prefix(load_weights(path))
    if not run.ledger.leaves_out_frozen:
        return weights

    shards = run.locate(f"{SHARDS}/{run.ledger.resume[0].tag}")
    if not shards.is_dir():
        raise UserError(f"{path} was saved without its frozen tensors, and {shards}, which {LEDGER} lists, is gone")
    return read_shards(shards).weights | weights
