"""`ds-train export`."""

import argparse
from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint import files, summary
from ds_train.checkpoint.folder import BEST, NEWEST, RunFolder, write_assets
from ds_train.checkpoint.weights import Weights, load_weights, plain_copy, tie_owners
from ds_train.errors import RunError, UserError
from ds_train.log import log, quietly
from ds_train.metrics.memory import size


def run(arguments: argparse.Namespace) -> int:
    folder, destination = RunFolder.existing(arguments.output_dir), arguments.dest.resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{arguments.dest} exists and is not an empty folder")
    average = folder.ledger.average
    name = arguments.checkpoint or (average.name if average else BEST)
    with quietly():
        from ds_train.engine.whole_weights import whole_weights
    weights = _compact(whole_weights(folder.path, name))
    destination.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(destination) as temporary:
        temporary.mkdir()
        distributed.save_tensors({"state_dict": weights}, temporary / NEWEST)
        is_funasr = "configuration.json" in folder.ledger.assets
        _require_equal(
            _add_assets_and_load(folder.path, temporary) if is_funasr else load_weights(temporary / NEWEST), weights
        )
        files.flush_tree(temporary)
    total = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    log.info(f"exported {name} to {arguments.dest} ({size(total)}), and checked that it loads")
    if not arguments.checkpoint and average and average.scores and summary.recommended(folder.ledger)[0] == BEST:
        log.warning(f"the average scored worse than the best checkpoint; --checkpoint {BEST} exports that")
    return 0


def _compact(weights: Weights) -> Weights:
    """A tensor read from shards may be a view of a far larger buffer, which torch would save whole."""
    owners = tie_owners(weights)
    copies = {owner: plain_copy(weights[owner]) for owner in set(owners.values())}
    return weights | {name: copies[owner] for name, owner in owners.items()}


def _add_assets_and_load(source: Path, export: Path) -> Weights:
    from ds_train.funasr_compat import exporting

    write_assets(exporting.export_assets(source), export)
    return exporting.load_as_users_do(export).model.state_dict()


def _require_equal(loaded: Weights, expected: Weights) -> None:
    for name, tensor in loaded.items():
        if isinstance(tensor, torch.Tensor) and not (
            name in expected and torch.equal(tensor, expected[name].to(tensor.dtype))
        ):
            raise RunError(f"the export does not load as it was saved: {name} differs. Nothing was written.")
