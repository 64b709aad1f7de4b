"""Takes over a run that FunASR's trainer began."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ds_train import distributed
from ds_train.checkpoint import files
from ds_train.checkpoint.folder import LEDGER, NEWEST, RunFolder
from ds_train.checkpoint.weights import load_file, weights_in, without_wrapper_prefix
from ds_train.engine.saved import CLIENT_KEY, OptimizerState, SavedState
from ds_train.errors import UserError
from ds_train.hooks.events import Progress
from ds_train.log import log
from ds_train.loop.state import RunState

ORIGINALS = "funasr_original"
_FUNASR_FILES = ("model.pt.*", "config.yaml", "configuration.json", "tensorboard", "latest", "zero_to_*.py", NEWEST)


def find_checkpoint(folder: RunFolder) -> Path | None:
    """FunASR's newest checkpoint: a file, or a folder of shards. A take-over that was cut short has moved it."""
    places = [folder.path / ORIGINALS / NEWEST]
    if not (folder.path / LEDGER).exists():
        places.insert(0, folder.path / NEWEST)
    return next((place for place in places if place.exists()), None)


def move_originals(folder: RunFolder) -> None:
    """model.pt goes last, so that the next start finishes a move that was cut short."""
    if distributed.is_master() and not (folder.path / LEDGER).exists() and (folder.path / NEWEST).exists():
        originals = folder.path / ORIGINALS
        originals.mkdir(exist_ok=True)
        for path in [path for pattern in _FUNASR_FILES for path in folder.path.glob(pattern)]:
            path.rename(files.unused_name(originals / path.name))
        log.info(f"taking over from FunASR's trainer; its files are now in {originals}")


def read_file(path: Path, model: nn.Module) -> SavedState:
    contents = load_file(path)
    weights = without_wrapper_prefix(weights_in(contents, path))
    optimizer = contents.get("optimizer")
    names = [name for name, _ in model.named_parameters()]  # FunASR optimizes them all, in this order
    if not optimizer or sum(len(group["params"]) for group in optimizer["param_groups"]) != len(names):
        return SavedState(weights, None, contents)
    states = {names[number]: state for number, state in optimizer["state"].items()}
    return SavedState(weights, OptimizerState.of(states), contents)


def adopt(saved: SavedState, source: Path) -> SavedState:
    """Give FunASR's record of its run the shape of ours. Its place within a slice is of its own batch order."""
    theirs: dict[str, Any] = saved.extras
    if CLIENT_KEY in theirs:
        return saved
    if "epoch" not in theirs:
        raise UserError(
            f"{source} holds weights but no training state, so it cannot be resumed. "
            "To fine-tune it, set init_param to it, and an output_dir that does not hold it."
        )
    scheduler = theirs.get("scheduler") or theirs.get("lr_scheduler") or {}
    updates = int(scheduler.get("last_epoch", theirs.get("batch_total", 0)))
    within = theirs.get("step_in_epoch") or 0
    progress = Progress(theirs["epoch"], (theirs.get("data_split_i") or 0) if within else 0, 0, within, updates)
    ours = {"engine": {"updates": updates}, "run": RunState(progress).as_plain_values()}
    return replace(saved, extras={CLIENT_KEY: ours})
