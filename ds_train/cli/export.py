"""`ds-train export`."""

import argparse
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint import files, summary
from ds_train.checkpoint.folder import BEST, BLEND, NEWEST, RunFolder
from ds_train.checkpoint.ledger import Ledger
from ds_train.checkpoint.weights import Weights, load_weights, plain_copy, require_equal, tie_owners
from ds_train.errors import UserError
from ds_train.log import log, quietly
from ds_train.metrics.memory import size


def run(arguments: argparse.Namespace) -> int:
    folder = RunFolder.existing(arguments.output_dir)
    destination = arguments.dest.resolve()
    if destination.exists() and not _is_empty_folder(destination):
        raise UserError(f"{arguments.dest} exists and is not an empty folder")

    name = arguments.checkpoint or _default_checkpoint(folder.ledger)
    is_checked = _export(folder, name, destination, arguments.format)

    contents = sorted(path.name for path in destination.iterdir())
    total_bytes = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    check = ", and checked that it loads" if is_checked else ""
    log.info(f"exported {name} to {arguments.dest} ({size(total_bytes)}){check}")
    log.info(f"it holds: {', '.join(contents)}")
    if name == BLEND and folder.ledger.blend:
        log.info(summary.blend_verdict(folder.ledger.blend))
    if not arguments.checkpoint and _average_is_worse(folder.ledger):
        log.warning(f"the average scored worse than the best checkpoint; --checkpoint {BEST} exports that")
    return 0


def _export(folder: RunFolder, name: str, destination: Path, kind: str | None) -> bool:
    """The destination appears only once the export is whole. Returns whether it was loaded back."""
    with quietly():  # these import DeepSpeed, which is slow, and prints
        from ds_train import backends
        from ds_train.engine.shards import read_whole_weights

    weights = _compact(read_whole_weights(folder.path, name))
    backend = backends.for_output_folder(folder)
    if kind and backend is None:
        raise UserError(f"--format {kind} needs the run of a recipe, and {folder.path} holds only weights")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(destination) as temporary:
        temporary.mkdir()
        is_checked = True
        if backend is None:
            distributed.save_tensors({"state_dict": weights}, temporary / NEWEST)
            require_equal(load_weights(temporary / NEWEST), weights)
        else:
            is_checked = backend.export(folder.path, weights, temporary, kind)
        files.flush_tree(temporary)
    return is_checked


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _default_checkpoint(ledger: Ledger) -> str:
    if ledger.blend:
        return BLEND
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
