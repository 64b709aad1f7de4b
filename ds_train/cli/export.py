"""`ds-train export`: writes a run's weights as a model folder that can be deployed."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint.exports import MODEL_CARD, require_writable_place
from ds_train.checkpoint.folder import BEST, BLEND, NEWEST, RunFolder
from ds_train.checkpoint.weights import Weights, has_lora, load_weights, plain_copy, require_equal, tie_owners
from ds_train.metrics.memory import size
from ds_train.monitoring import model_card, summary
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, quietly

_HOW_TO_LOAD_WEIGHTS = f"""\
import torch

weights = torch.load("{NEWEST}")["state_dict"]  # for your own module's load_state_dict"""


def run(arguments: argparse.Namespace) -> int:
    """Export the recommended or the named checkpoint as a model folder, and return 0.

    Raise a UserError if the destination is not new or empty, or if tuning made the model worse and no checkpoint is
    named.
    """
    path = arguments.output_dir
    checkpoint = arguments.checkpoint
    if path.is_file() and path.name.startswith(NEWEST) and not checkpoint:  # as the closing summary prints it
        checkpoint = path.name
        path = path.parent
    folder = RunFolder.existing(path)
    destination = arguments.dest.resolve()
    if destination.exists() and not _is_empty_folder(destination):
        raise UserError(f"{arguments.dest} exists and is not an empty folder. Choose another destination.")
    require_writable_place(destination, "Choose another destination.")

    recommended, _ = summary.recommended(folder.ledger)
    name = checkpoint or recommended or BEST
    regression = summary.regression_from_start(folder.ledger)
    if regression and not checkpoint:
        raise UserError(
            f"{regression}.\n  Keep {summary.base_name(folder.ledger)}, or tune again with a lower optim_conf.lr. "
            f"To export this run all the same, add --checkpoint {name}."
        )
    checks = _export(folder, name, destination, arguments)

    contents = sorted(path.name for path in destination.iterdir())
    total_bytes = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    checked = f", and checked that {' and that '.join(checks)}" if checks else ""
    log.info(f"exported {name} to {arguments.dest} ({size(total_bytes)}){checked}")
    log.info(f"it holds: {', '.join(contents)}")
    if name == BLEND and folder.ledger.blend:
        log.info(summary.blend_verdict(folder.ledger.blend))
    elif regression:
        log.warning(regression)
    elif name == recommended:
        log.info(f"{name} is the recommended checkpoint; --checkpoint exports another")
    return 0


def _export(folder: RunFolder, name: str, destination: Path, arguments: argparse.Namespace) -> Sequence[str]:
    """Write the model folder with its README, and return phrases that say what was checked.

    The destination appears only once it is complete.
    """
    with quietly():  # these import DeepSpeed, which is slow, and prints
        from ds_train import backends
        from ds_train.backends.base import Exported, ExportOptions
        from ds_train.engine.shards import read_whole_weights

    options = ExportOptions(arguments.format, arguments.merge_lora, arguments.trust_remote_code)
    weights = _compact(read_whole_weights(folder.path, name))
    backend = backends.for_output_folder(folder)
    if backend is None and (options.kind or options.merge_lora):
        flag = f"--format {options.kind}" if options.kind else "--merge-lora"
        raise UserError(f"{flag} needs the run of a recipe, and {folder.path} holds only weights")
    if options.merge_lora and not has_lora(weights):
        raise UserError(f"{name} has no LoRA to merge, and is a plain model already. Leave out --merge-lora.")

    destination.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(destination) as temporary:
        temporary.mkdir()
        if backend is None:
            distributed.save_tensors({"state_dict": weights}, temporary / NEWEST)
            require_equal(load_weights(temporary / NEWEST), weights)
            exported = Exported(_HOW_TO_LOAD_WEIGHTS, checks=["it loads"])
        else:
            exported = backend.export(folder.path, weights, temporary, options)
        card = model_card.text(folder.ledger, name, exported.how_to_load)
        (temporary / MODEL_CARD).write_text(card, encoding="utf-8")
        files.flush_tree(temporary)
    return exported.checks


def _is_empty_folder(path: Path) -> bool:
    """Return whether the path is an existing folder with nothing in it."""
    return path.is_dir() and not any(path.iterdir())


def _compact(weights: Weights) -> Weights:
    """Return the weights as CPU copies, in fp32 if they are floating point, with tied tensors still shared.

    A tensor read from a sharded checkpoint may be a view of a far larger buffer, which torch would save whole.
    """
    owners = tie_owners(weights)
    copies = {owner: plain_copy(weights[owner]) for owner in set(owners.values())}
    return weights | {name: copies[owner] for name, owner in owners.items()}
