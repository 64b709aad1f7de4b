"""`ds-train export`: writes a run's weights as a model folder that can be deployed."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ds_train import backends, distributed
from ds_train.backends.runtimes.base import FULL_PRECISION
from ds_train.checkpoint.exports import MODEL_CARD, require_writable_place
from ds_train.checkpoint.folder import BEST, BLEND, NEWEST, RunFolder
from ds_train.checkpoint.weights import Weights, has_lora, load_weights, plain_copy, require_equal, tie_owners
from ds_train.metrics.memory import size
from ds_train.monitoring import model_card, summary
from ds_train.monitoring.model_card import ExportFacts
from ds_train.speech.corpus.formats import find_paths
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, quietly

if TYPE_CHECKING:
    from ds_train.backends.base import Exported  # it imports DeepSpeed

_FOR_OTHER_RUNTIMES = ("onnx", "sherpa", "ct2")
_HOW_TO_LOAD_WEIGHTS = f"""\
import torch

weights = torch.load("{NEWEST}")["state_dict"]  # for your own module's load_state_dict"""


def run(arguments: argparse.Namespace) -> int:
    """Export the recommended or the named checkpoint as a model folder, and return 0.

    Raise a UserError if the destination is not new or empty, if tuning made the model worse and no checkpoint is
    named, or if the export transcribes clearly worse than the run.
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
    if arguments.quantize and arguments.format not in _FOR_OTHER_RUNTIMES:
        raise UserError("--quantize needs --format ct2 (Whisper), sherpa (Paraformer and SenseVoice) or onnx")
    if arguments.verify:
        find_paths(arguments.verify)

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
    log.info(f"exported {name} to {arguments.dest} ({size(total_bytes)} in all){checked}")
    log.info(f"it holds: {', '.join(contents)}")
    if name == BLEND and folder.ledger.blend:
        log.info(summary.blend_verdict(folder.ledger.blend))
    elif regression:
        log.warning(regression)
    elif name == recommended:
        log.info(f"{name} is the recommended checkpoint; --checkpoint exports another")
    return 0


def _export(folder: RunFolder, name: str, destination: Path, arguments: argparse.Namespace) -> Sequence[str]:
    """Write the model folder, verify it, add its README, and return phrases that say what was checked.

    The destination appears only once it is complete.
    """
    with quietly():  # it imports DeepSpeed, which is slow, and prints
        from ds_train.cli import export_check

    with _removing_new_parents(destination), files.atomic_write(destination) as temporary:
        temporary.mkdir()
        exported = _write(folder, name, temporary, arguments)
        verification = None
        if exported.library and not arguments.no_verify:
            verification = export_check.verify(folder.path, name, temporary, exported, arguments)
        precision = arguments.quantize or FULL_PRECISION
        facts = ExportFacts(exported.library, precision, arguments.format in _FOR_OTHER_RUNTIMES, verification)
        card = model_card.text(folder.ledger, name, exported.how_to_load, facts)
        (temporary / MODEL_CARD).write_text(card, encoding="utf-8")
        files.flush_tree(temporary)
    return exported.checks


def _write(folder: RunFolder, name: str, temporary: Path, arguments: argparse.Namespace) -> "Exported":
    """Write the checkpoint into an empty folder, in the format that the arguments ask for."""
    from ds_train.backends.base import Exported, ExportOptions
    from ds_train.engine.shards import read_whole_weights

    precision = arguments.quantize or FULL_PRECISION
    options = ExportOptions(arguments.format, precision, arguments.merge_lora, arguments.trust_remote_code)
    weights = _compact(read_whole_weights(folder.path, name))
    backend = backends.for_output_folder(folder)
    flags = {f"--format {options.kind}": options.kind, "--merge-lora": options.merge_lora, "--verify": arguments.verify}
    if backend is None and (given := [flag for flag, value in flags.items() if value]):
        raise UserError(f"{given[0]} needs the run of a recipe, and {folder.path} holds only weights")
    if options.merge_lora and not has_lora(weights):
        raise UserError(f"{name} has no LoRA to merge, and is a plain model already. Leave out --merge-lora.")
    if backend:
        return backend.export(folder.path, weights, temporary, options)
    distributed.save_tensors({"state_dict": weights}, temporary / NEWEST)
    require_equal(load_weights(temporary / NEWEST), weights)
    return Exported(_HOW_TO_LOAD_WEIGHTS, checks=["it loads"])


@contextmanager
def _removing_new_parents(destination: Path) -> Iterator[None]:
    """Make the folders above the destination, and remove those that are still empty when the block ends."""
    new_parents = [parent for parent in destination.parents if not parent.exists()]
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for parent in filter(_is_empty_folder, new_parents):
            parent.rmdir()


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
