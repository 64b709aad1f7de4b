"""Repairs an output folder at start-up, and keeps its copy of the weights in the library's format up to date."""

from ds_train import distributed
from ds_train.checkpoint.folder import NEWEST, Assets, RunFolder
from ds_train.checkpoint.ledger import LibraryCopy, StartRecord
from ds_train.checkpoint.repair import repair
from ds_train.checkpoint.weights import LibraryWeights
from ds_train.config.settings import TrainSettings
from ds_train.engine.shards import read_whole_weights
from ds_train.monitoring import summary
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


def repair_folder(
    folder: RunFolder, assets: Assets, settings: TrainSettings, copy: LibraryWeights | None, start: StartRecord
) -> None:
    """Repair the output folder on rank 0, and give every rank the new ledger.

    If the copy in the model library's format, such as model.safetensors, is missing or damaged, it is written again
    from the newest checkpoint. All ranks must call it.
    """
    with distributed.together():
        if distributed.is_master():
            repair(folder, assets, settings, start)
            if copy and folder.ledger.checkpoints and not copy.is_whole(folder.path / copy.name):
                log.warning(f"{copy.name} is missing or damaged, and is written again")
                _write_copy(copy, folder, NEWEST)
    folder.ledger = distributed.from_master(folder.ledger)


def copy_recommended_weights(folder: RunFolder, copy: LibraryWeights) -> None:
    """Write the recommended checkpoint in the model library's format (model.safetensors), unless it is up to date.

    The caller must hold the folder's lock.
    """
    ledger = folder.ledger
    name, _ = summary.recommended(ledger)
    if name is None:
        return
    held = ledger.library_copy.version if ledger.library_copy else summary.version_of(ledger, NEWEST)
    if held != summary.version_of(ledger, name):
        _write_copy(copy, folder, name)


def _write_copy(copy: LibraryWeights, folder: RunFolder, name: str) -> None:
    """Write the checkpoint `name` in the model library's format, and record that in the ledger.

    If the checkpoint cannot be read, only warn.
    """
    try:
        weights = read_whole_weights(folder.path, name)
    except UserError as error:
        log.warning(f"{copy.name} cannot be written: {error}")
        return
    folder.staging.mkdir(exist_ok=True)
    copy.write(weights, folder.staging / copy.name)
    made_from = LibraryCopy(name=name, version=summary.version_of(folder.ledger, name))
    folder.commit(folder.draft().updated(library_copy=made_from))
