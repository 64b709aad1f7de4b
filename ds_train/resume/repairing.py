"""Repairs an output folder at a start, on behalf of all ranks."""

from contextlib import suppress

from ds_train import distributed
from ds_train.checkpoint.folder import NEWEST, Assets, RunFolder
from ds_train.checkpoint.repair import repair
from ds_train.checkpoint.weights import LibraryWeights
from ds_train.config.settings import TrainSettings
from ds_train.engine.shards import read_whole_weights
from ds_train.errors import UserError
from ds_train.log import log


def repair_folder(folder: RunFolder, assets: Assets, settings: TrainSettings, copy: LibraryWeights | None) -> None:
    """Collective."""
    with distributed.together():
        if distributed.is_master():
            repair(folder, assets, settings)
            if copy and folder.ledger.checkpoints and not copy.is_whole(folder.path / copy.name):
                _write_again(copy, folder)
    folder.ledger = distributed.from_master(folder.ledger)


def _write_again(copy: LibraryWeights, folder: RunFolder) -> None:
    log.warning(f"{copy.name} is missing or damaged, and is written again")
    with suppress(UserError):  # model.pt is lost too, as has been said, and the next save writes both
        weights = read_whole_weights(folder.path, NEWEST)
        folder.staging.mkdir(exist_ok=True)
        copy.write(weights, folder.staging / copy.name)
        folder.commit(folder.draft())
