"""Puts back the files of an output folder that can be made again: the copies of weight files, and the assets."""

import filecmp
from pathlib import Path

from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import BEST, NEWEST, Assets, RunFolder, write_assets
from ds_train.log import log


def repair(folder: RunFolder, assets: Assets) -> None:
    """The caller holds the folder's lock. A folder that is whole is not touched."""
    if not folder.ledger.resume:
        return
    lost = _lost_copies(folder) | _lost_assets(folder, assets)
    if not lost:
        return
    write_assets(lost, folder.staging)
    ledger = folder.draft()
    sizes = {name: (folder.staging / name).stat().st_size for name in lost if name in assets}
    names = tuple(dict.fromkeys([*ledger.assets, *sizes]))
    folder.commit(ledger.updated(assets=names, asset_sizes=ledger.asset_sizes | sizes))


def _lost_copies(folder: RunFolder) -> dict[str, str | Path]:
    ledger = folder.ledger
    if ledger.best is None:
        return {}
    lost: dict[str, str | Path] = {}
    for name, original in ((NEWEST, ledger.checkpoints[-1]), (BEST, ledger.best)):
        problem = damage.at_a_glance(folder.path / name)
        if not problem:
            continue
        if damage.of_tensor_file(folder.path / original.name):
            log.warning(f"{problem}, and {original.name}, of which it was a copy, is not whole either")
        else:
            log.warning(f"{problem}, and is copied again from {original.name}")
            lost[name] = folder.path / original.name
    return lost


def _lost_assets(folder: RunFolder, assets: Assets) -> dict[str, str | Path]:
    lost = {}
    for name, source in assets.items():
        path = folder.path / name
        if name in folder.ledger.assets:
            problem = folder.asset_damage(name) or _is_the_start_of(path, source)
            if problem:
                log.warning(f"{problem}, and is written again")
                lost[name] = source
        elif not path.exists():  # the release that began the run did not copy it
            lost[name] = source
    return lost


def _is_the_start_of(path: Path, source: str | Path) -> str | None:
    """A file that was cut at the end of a line can be told from an edited one only beside its source."""
    if isinstance(source, Path):
        if filecmp.cmp(source, path, shallow=False):
            return None
        whole = source.read_bytes()
    else:
        whole = source.encode()
    content = path.read_bytes()
    if content != whole and whole.startswith(content):
        return f"{path} is cut short"
    return None
