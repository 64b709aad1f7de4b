"""Repairs an output folder when a run resumes: its ranking, model.pt and model.pt.best, and its assets."""

import filecmp
from pathlib import Path

from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import BEST, NEWEST, Assets, RunFolder, write_assets
from ds_train.checkpoint.ledger import Checkpoint, Ledger, StartRecord, first_set
from ds_train.config.settings import TrainSettings
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


def repair(folder: RunFolder, assets: Assets, settings: TrainSettings, start: StartRecord) -> None:
    """Restore the folder's damaged files where possible, and rank its checkpoints as the settings ask.

    The caller must hold the folder's lock. If nothing needs to change, nothing is written.
    """
    if not folder.ledger.resume:
        return
    ledger = with_lost_files_marked(folder, _with_ranking_from_settings(folder.draft(), settings))
    if ledger.blend and settings.max_forgetting is None and damage.check_tensor_file(folder.path / ledger.blend.name):
        log.warning(f"{ledger.blend.name} is missing or damaged. Set train_conf.max_forgetting to make it again.")
        ledger = ledger.without_blend()
    if ledger.settings:  # the starting weights may have been found at a new path
        ledger = ledger.with_settings(ledger.settings.model_copy(update={"start": start}))
    files = _copies_to_make(folder, ledger) | _assets_to_rewrite(folder, assets)
    if not files and ledger == folder.draft():
        return
    write_assets(files, folder.staging)
    sizes = {name: (folder.staging / name).stat().st_size for name in files if name in assets}
    names = tuple(dict.fromkeys([*ledger.assets, *sizes]))
    folder.commit(ledger.updated(assets=names, asset_sizes=ledger.asset_sizes | sizes))


def with_lost_files_marked(folder: RunFolder, ledger: Ledger) -> Ledger:
    """Return the ledger with `is_lost` set on each checkpoint whose file is missing or truncated.

    The best one is not lost while its copy, model.pt.best, is intact. A lost checkpoint must not rank as the best, or
    take the place of an intact one among those that are kept.
    """
    checkpoints = []
    for entry in ledger.checkpoints:
        is_lost = bool(damage.quick_check(folder.path / entry.name))
        if is_lost and folder.ledger.best == entry:
            is_lost = bool(damage.quick_check(folder.path / BEST))
        checkpoints.append(entry.model_copy(update={"is_lost": is_lost}))
    return ledger.updated(checkpoints=tuple(checkpoints))


def _with_ranking_from_settings(ledger: Ledger, settings: TrainSettings) -> Ledger:
    """Return the ledger ranked by the stat that the settings name, if its newest checkpoint has that stat.

    Raise a UserError if it is a custom stat whose direction is not known.
    """
    stat = settings.avg_keep_nbest_models_type
    if not ledger.checkpoints or stat not in first_set(ledger.checkpoints[-1].scores):
        return ledger
    if settings.ranks_by_own_stat and settings.own_stat_direction is None and stat != ledger.ranked_by:
        raise UserError(f"to rank the checkpoints by {stat}, set train_conf.higher_is_better to true or false")
    ranked = ledger.updated(ranked_by=stat, higher_is_better=settings.own_stat_is_higher_better)
    if ranked != ledger:
        log.info(f"the checkpoints that are kept are ranked again, by {stat}")
    return ranked


def _copies_to_make(folder: RunFolder, ledger: Ledger) -> dict[str, str | Path]:
    """Return {name: checkpoint to copy} for model.pt and model.pt.best, each only if it is damaged or out of date."""
    best = ledger.best
    if best is None:
        return {}
    copies = _copy_if_damaged(folder, NEWEST, ledger.checkpoints[-1]) | _copy_if_damaged(folder, BEST, best)
    earlier_best = folder.ledger.best
    if earlier_best and earlier_best.name != best.name and not damage.check_tensor_file(folder.path / best.name):
        copies[BEST] = folder.path / best.name
    return copies


def _copy_if_damaged(folder: RunFolder, name: str, original: Checkpoint) -> dict[str, str | Path]:
    """Return {name: path of the original} if the file `name` is damaged and its original is intact, or else {}."""
    problem = damage.check_tensor_file(folder.path / name)
    if not problem:
        return {}
    if damage.check_tensor_file(folder.path / original.name):
        log.warning(f"{problem}, and {original.name}, of which it was a copy, is damaged too")
        return {}
    log.warning(f"{problem}, and is copied from {original.name}")
    return {name: folder.path / original.name}


def _assets_to_rewrite(folder: RunFolder, assets: Assets) -> dict[str, str | Path]:
    """Return {name: text, or file to copy} for the assets that are missing or damaged.

    configuration.json is also included if it is outdated.
    """
    lost = {}
    for name, source in assets.items():
        path = folder.path / name
        if name in folder.ledger.assets:
            problem = folder.asset_damage(name) or _check_truncated(path, source)
            if problem:
                log.warning(f"{problem}, and is written again")
                lost[name] = source
            elif name == "configuration.json" and _is_outdated(path, source, folder.ledger.asset_sizes.get(name)):
                lost[name] = source
        elif not path.exists():  # the release that began the run did not copy it
            lost[name] = source
    return lost


def _is_outdated(path: Path, source: str | Path, written_size: int | None) -> bool:
    """Return whether a file still has the size it was written with, but differs from the text `source`.

    The unchanged size is taken to mean that nobody has edited the file. If `source` is a path, return False.
    """
    return isinstance(source, str) and path.stat().st_size == written_size and path.read_bytes() != source.encode()


def _check_truncated(path: Path, source: str | Path) -> str | None:
    """Return a message if the file holds only the beginning of the text or file it was written from, or else None.

    Only this comparison can tell a file that was truncated at the end of a line from one that was edited.
    """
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
