"""`ds-train export`."""

import argparse
from pathlib import Path

import torch

from ds_train import distributed
from ds_train.checkpoint import files, summary
from ds_train.checkpoint.folder import BEST, NEWEST, RunFolder, write_assets
from ds_train.checkpoint.ledger import Ledger
from ds_train.checkpoint.weights import Weights, load_weights, plain_copy, tie_owners
from ds_train.errors import UserError
from ds_train.log import log, quietly
from ds_train.metrics.memory import size


def run(arguments: argparse.Namespace) -> int:
    folder = RunFolder.existing(arguments.output_dir)
    destination = arguments.dest.resolve()
    if destination.exists() and not _is_empty_folder(destination):
        raise UserError(f"{arguments.dest} exists and is not an empty folder")

    name = arguments.checkpoint or _default_checkpoint(folder.ledger)
    _export(folder, name, destination)

    contents = sorted(path.name for path in destination.iterdir())
    total_bytes = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    log.info(f"exported {name} to {arguments.dest} ({size(total_bytes)}), and checked that it loads")
    log.info(f"it holds: {', '.join(contents)}")
    if not arguments.checkpoint and _average_is_worse(folder.ledger):
        log.warning(f"the average scored worse than the best checkpoint; --checkpoint {BEST} exports that")
    return 0


def _export(folder: RunFolder, name: str, destination: Path) -> None:
    """The destination appears only once the export is whole, and has been loaded back."""
    with quietly():  # these import DeepSpeed, which is slow, and prints
        from ds_train import backends
        from ds_train.engine.shards import read_whole_weights

    weights = _compact(read_whole_weights(folder.path, name))
    backend = backends.for_output_folder(folder)
    assets = backend.export_assets(folder.path) if backend else {}
    destination.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(destination) as temporary:
        temporary.mkdir()
        distributed.save_tensors({"state_dict": weights}, temporary / NEWEST)
        if backend is None:
            loaded = load_weights(temporary / NEWEST)
        else:
            write_assets(assets, temporary)
            loaded = backend.load_export(temporary)
        _require_equal(loaded, weights)
        files.flush_tree(temporary)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _default_checkpoint(ledger: Ledger) -> str:
    if ledger.average:
        return ledger.average.name
    return BEST


def _average_is_worse(ledger: Ledger) -> bool:
    if ledger.average is None or not ledger.average.scores:
        return False
    recommended, _ = summary.recommended(ledger)
    return recommended == BEST


def _compact(weights: Weights) -> Weights:
    """A tensor read from shards may be a view of a far larger buffer, which torch would save whole."""
    owners = tie_owners(weights)
    copies = {owner: plain_copy(weights[owner]) for owner in set(owners.values())}
    return weights | {name: copies[owner] for name, owner in owners.items()}


def _require_equal(loaded: Weights, saved: Weights) -> None:
    for name, tensor in loaded.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if name not in saved or not torch.equal(tensor, saved[name].to(tensor.dtype)):
            raise UserError(f"the export does not load as it was saved: {name} differs. Nothing was written.")
