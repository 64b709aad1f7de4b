"""Takes over a run that FunASR's trainer began."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from ds_train import distributed
from ds_train.checkpoint.folder import NEWEST, RunFolder, has_ledger
from ds_train.checkpoint.weights import load_file, weights_in, without_wrapper_prefix
from ds_train.engine.saved_state import CLIENT_KEY, OptimizerState, SavedState
from ds_train.hooks.events import Progress
from ds_train.resume.state import RunState
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

ORIGINALS = "funasr_original"
# model.pt is moved last, so that the next start finishes a move that was cut short.
_FUNASR_FILES = ("model.pt.*", "config.yaml", "configuration.json", "tensorboard", "latest", "zero_to_*.py", NEWEST)


def find_checkpoint(folder: RunFolder) -> Path | None:
    """Return the path of the model.pt (a file or a sharded folder) that FunASR's trainer left here, or None."""
    if _is_funasr_folder(folder):
        return folder.path / NEWEST
    moved = folder.path / ORIGINALS / NEWEST  # by a take-over that was cut short before its first save
    if moved.exists():
        return moved
    return None


def move_originals(folder: RunFolder) -> None:
    """Move FunASR's files into a subfolder on rank 0, because this trainer writes files of the same names."""
    if not (distributed.is_master() and _is_funasr_folder(folder)):
        return
    originals = folder.path / ORIGINALS
    originals.mkdir(exist_ok=True)
    for pattern in _FUNASR_FILES:
        for path in list(folder.path.glob(pattern)):
            path.rename(files.unused_name(originals / path.name))
    log.info(f"taking over from FunASR's trainer; its files are now in {originals}")


def read_single_file(path: Path, model: nn.Module) -> SavedState:
    """Return the weights, optimizer state and other contents of a `model.pt*` file from ds_train or FunASR.

    The optimizer state is None unless the file is FunASR's, and its optimizer has as many parameters as the model: that
    state is stored by parameter number.
    """
    contents = load_file(path)
    weights = without_wrapper_prefix(weights_in(contents, path))
    optimizer = contents.get("optimizer")
    if not optimizer:
        return SavedState(weights, None, contents)

    names = [name for name, _ in model.named_parameters()]  # FunASR optimizes them all, in this order
    saved_count = sum(len(group["params"]) for group in optimizer["param_groups"])
    if saved_count != len(names):
        return SavedState(weights, None, contents)
    states = {names[number]: state for number, state in optimizer["state"].items()}
    return SavedState(weights, OptimizerState.from_unsharded(states), contents)


def convert_funasr_state(saved: SavedState, source: Path) -> SavedState:
    """Convert the epoch and step counts in FunASR's checkpoint to this trainer's format.

    Raise a UserError if the file holds only weights.
    """
    record = saved.extras
    if "epoch" not in record:
        raise UserError(
            f"{source} holds weights but no training state, so it cannot be resumed. "
            "To fine-tune it, set init_param to it, and an output_dir that does not hold it."
        )
    scheduler = record.get("scheduler") or record.get("lr_scheduler") or {}
    updates = int(scheduler.get("last_epoch", record.get("batch_total", 0)))
    step_in_epoch = record.get("step_in_epoch") or 0
    data_slice = 0
    if step_in_epoch:
        data_slice = record.get("data_split_i") or 0

    # FunASR's position within a slice is in its own batch order, so that slice starts again.
    progress = Progress(record["epoch"], data_slice, batches_done=0, step_in_epoch=step_in_epoch, step=updates)
    ours = {"engine": {"updates": updates}, "run": RunState(progress).as_plain_values()}
    return replace(saved, extras={CLIENT_KEY: ours})


def _is_funasr_folder(folder: RunFolder) -> bool:
    """Return whether the output folder was written by FunASR's trainer: it has a model.pt but no ledger."""
    return (folder.path / NEWEST).exists() and not has_ledger(folder.path)
