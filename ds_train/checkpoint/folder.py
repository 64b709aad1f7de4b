"""A run's output folder, which is changed only by atomic commits.

A commit's files are first written under `.staging-{commit}/`, laid out like the folder. The commit takes effect when
ledger.json is replaced. The files are then moved into place, and discarded ones are deleted. That last part needs no
disk space, and if it is interrupted, the next start finishes it.

"Assets" are the files that go with the weights, such as the recipe and the token list.
"""

import errno
import fcntl
import filecmp
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import yaml

from ds_train.checkpoint import damage
from ds_train.checkpoint.ledger import SHARDS, DamagedLedger, Ledger
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, warn_once
from ds_train.utils.text import read_text

LEDGER = "ledger.json"
LEDGER_COPY = "ledger.json.bak"
RECIPE = "config.yaml"
NEWEST = "model.pt"
BEST = "model.pt.best"
BLEND = "model.pt.blend"
METRICS = "metrics.jsonl"
METRICS_CSV = "metrics.csv"
REPORT = "report.html"
LATEST = f"{SHARDS}/latest"
LOCK = ".lock"
TRAINING_BYTE = 1  # in the lock file: every owner locks byte 0, and a training run also locks this byte
_OTHER_OWN_NAMES = (RECIPE, METRICS, METRICS_CSV, SHARDS, "bad_data.jsonl", "train.log", REPORT, "tensorboard")

Assets = Mapping[str, str | Path]  # name in the folder -> text to write, or a file to copy


def checkpoint_name(epoch: int, step_in_epoch: int) -> str:
    """Return FunASR's name for a weight file. A checkpoint at the end of an epoch has no step in its name."""
    if step_in_epoch:
        return f"model.pt.ep{epoch}.{step_in_epoch}"
    return f"model.pt.ep{epoch}"


def average_name(count: int) -> str:
    """Return the file name for the average of `count` checkpoints."""
    return f"model.pt.avg{count}"


class FolderInUse(UserError):
    """Another process holds the lock of the output folder."""


class RunFolder:
    """A run's output folder and its ledger. The trainer saves through it, and the other commands read through it.

    To change the folder: hold `locked()`, write new files under `staging`, and `commit` a ledger built from `draft()`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger()
        self._uses_backup = False
        self.reload()

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """Return the `RunFolder` of a run that has started. Raise a UserError if the path has no ledger."""
        if not has_ledger(path):
            raise UserError(f"{path} is not an output folder of ds-train: it has no {LEDGER}")
        return cls(path)

    def reload(self) -> None:
        """Read the ledger from disk, or from its backup if it is missing or damaged.

        A new folder gets an empty ledger. Raise DamagedLedger if neither file can be read.
        """
        self._uses_backup = False
        if not has_ledger(self.path):
            self.ledger = Ledger()
            return
        for name in (LEDGER, LEDGER_COPY):
            with suppress(FileNotFoundError, DamagedLedger):
                self.ledger = Ledger.parse((self.path / name).read_bytes(), str(self.path / name))
                return
            self._uses_backup = True
            if (self.path / LEDGER_COPY).is_file():
                warn_once(f"{self.path / LEDGER} is missing or damaged, so its copy, {LEDGER_COPY}, is used")
        raise DamagedLedger(str(self.path / LEDGER), "damaged")

    def recipe(self) -> dict[str, Any]:
        """Return the recipe in config.yaml.

        The result is empty if the run had no recipe. It is also empty, with a warning, if the file is damaged.
        """
        path = self.locate(RECIPE)
        if RECIPE not in self.ledger.assets:
            return {}
        problem = self.asset_damage(RECIPE)
        if not problem:
            with suppress(yaml.YAMLError, UserError):
                recipe = yaml.safe_load(read_text(path))
                if isinstance(recipe, dict):
                    return recipe
            problem = f"{path} is damaged"
        log.warning(f"{problem}, so the run's settings are not known. To restore it, run the training command again.")
        return {}

    def require_intact_weights(self, name: str) -> None:
        """Raise a UserError if this weight file is missing or damaged.

        Only files that the run wrote are checked, because others may have no checksums.
        """
        ours = {NEWEST, BEST, BLEND, *(entry.name for entry in self.ledger.checkpoints)}
        if self.ledger.average:
            ours.add(self.ledger.average.name)
        if not (self.ledger.checkpoints and name in ours):
            return
        problem = damage.check_tensor_file(self.locate(name))
        if problem:
            raise UserError(f"{self.path}: {problem}. Choose another of its weight files, or run its training again.")

    def asset_damage(self, name: str) -> str | None:
        """Describe the damage to an asset, such as the recipe, or return None if it is intact."""
        return damage.check_asset(self.locate(name), self.ledger.asset_sizes.get(name))

    def require_intact_assets(self) -> None:
        """Raise a UserError if an asset is missing or damaged, and warn about any whose size has changed.

        Commands call this before they build the run's model from the assets.
        """
        for name in self.ledger.assets:
            # Earlier releases recorded no sizes, and also copied files that no model needs and a user may delete.
            if name not in self.ledger.asset_sizes and not self.locate(name).exists():
                continue
            problem = self.asset_damage(name)
            if problem:
                raise UserError(f"{problem}. To restore it, run the training command again, even for a finished run.")
            size = self.locate(name).stat().st_size
            if size != self.ledger.asset_sizes.get(name, size):
                warn_once(f"{self.locate(name)} has changed since the run wrote it, and is used as it is")

    def locate(self, name: str) -> Path:
        """Return the path of a committed file. After an interrupted commit, that may be in the staging folder."""
        staged = self._staging(self.ledger.commit) / name
        if staged.exists():
            return staged
        return self.path / name

    @contextmanager
    def locked(self, *, for_training: bool = False) -> Iterator[None]:
        """Create the folder if needed, lock it for this block, reload the ledger and finish any interrupted commit.

        Raise FolderInUse if another process holds the lock. `for_training` lets other processes see that the owner is a
        training run. The lock ends with the process, and data loader workers do not inherit it.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a")
        except OSError as error:
            raise UserError(f"cannot write to output_dir {self.path}: {error.strerror}") from error
        with lock:
            self._acquire(lock, TRAINING_BYTE + for_training)
            # The last owner may have committed since the ledger was read, or have been killed halfway.
            self.reload()
            self._refuse_shards_without_a_ledger()
            if self._uses_backup:
                self._write_ledger(self.ledger)
            self.finish_commit()
            for leftover in self.path.glob(".*.partial"):
                files.remove(leftover)
            yield

    @property
    def staging(self) -> Path:
        """The folder in which to write the next commit's files."""
        return self._staging(self.ledger.commit + 1)

    def commit(self, ledger: Ledger) -> None:
        """Atomically save `ledger`, move the files under `staging` into place, and delete those that it discards."""
        self.staging.mkdir(exist_ok=True)
        has_new_resume_point = ledger.resume[:1] != self.ledger.resume[:1]
        if has_new_resume_point:
            # DeepSpeed's own tools find the newest shards through this file.
            write_assets({LATEST: ledger.resume[0].tag}, self.staging)
        ledger = ledger.updated(commit=self.ledger.commit + 1)
        write_assets({LEDGER_COPY: _ledger_json(ledger)}, self.staging)
        # The files must be on disk before a ledger names them.
        files.flush_tree(self.staging)

        self._write_ledger(ledger)
        self.ledger = ledger
        self.finish_commit()

    def draft(self) -> Ledger:
        """Return a copy of the ledger to build the next commit from, with an empty list of files to discard."""
        return self.ledger.updated(discard=())

    def finish_commit(self) -> None:
        """Move the last commit's files into place, delete those that it discards, and remove all staging folders."""
        staged = self._staging(self.ledger.commit)
        if staged.exists():
            self._move_staged_files(staged)
            self._prune()
        for leftover in self.path.glob(".staging-*"):
            files.remove(leftover)

    def add_assets(self, assets: Assets) -> None:
        """Commit the files that go with the weights, such as the recipe and the token list, if any has changed."""
        changed = {}
        for name, source in assets.items():
            if not _has_same_contents(source, self.path / name):
                changed[name] = source

        names = tuple(assets)
        is_new_folder = self.ledger.commit == 0
        if changed or names != self.ledger.assets or is_new_folder:
            not_ours = [name for name in changed if name not in self.ledger.assets]
            if is_new_folder:
                not_ours += [METRICS, METRICS_CSV]
            self.set_aside(not_ours)
            write_assets(changed, self.staging)
            sizes = {name: _size_of(source) for name, source in assets.items()}
            self.commit(self.draft().updated(assets=names, asset_sizes=sizes))

    def set_aside(self, names: Iterable[str]) -> None:
        """Rename these files, if they exist, to `*.orig`, so that a file which the run did not write is not lost."""
        for name in names:
            path = self.path / name
            if path.exists():
                moved = path.rename(files.unused_name(path, ".orig"))
                log.warning(f"{path} was not written by this run, and is now {moved.name}")

    def _refuse_shards_without_a_ledger(self) -> None:
        """Raise DamagedLedger if the folder has DeepSpeed checkpoints but no ledger.

        Otherwise it would be mistaken for a new folder, or for one that FunASR wrote.
        """
        if not has_ledger(self.path) and any(self.path.glob(f"{SHARDS}/checkpoint-*/*model_states.pt")):
            raise DamagedLedger(str(self.path / LEDGER), "missing")

    def _write_ledger(self, ledger: Ledger) -> None:
        """Replace ledger.json atomically."""
        with files.atomic_write(self.path / LEDGER) as temporary:
            temporary.write_text(_ledger_json(ledger), encoding="utf-8")

    def _acquire(self, lock: TextIO, length: int) -> None:
        """Lock the first `length` bytes of the open file, or raise FolderInUse if another process holds them.

        On a file system without locks, only warn.
        """
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, length)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise FolderInUse(f"another run is using {self.path}. Stop it, or set another output_dir.") from None
            log.warning(f"{self.path} cannot be locked ({error.strerror}): start only one run in it at a time")

    def _staging(self, commit: int) -> Path:
        """Return the staging folder of the commit with this number."""
        return self.path / f".staging-{commit}"

    def _move_staged_files(self, staged: Path) -> None:
        """Move a commit's files from its staging folder to their places."""
        # Move each shard folder in one rename, so that it is never half full, and before `latest` points to it.
        shard_folders = sorted((staged / SHARDS).glob("checkpoint-*"))
        other_paths = [path for path in staged.rglob("*") if not _is_within(path, shard_folders)]
        for folder in shard_folders:
            self._move_into_place(folder, staged)
        for path in other_paths:
            if not path.is_dir():
                self._move_into_place(path, staged)

    def _move_into_place(self, source: Path, staged: Path) -> None:
        """Move a file or folder from under `staged` to the same relative path in the output folder."""
        target = self.path / source.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            source.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            raise UserError(f"{target.parent} must be on the same file system as {self.path}") from error
        files.flush(target.parent)

    def _prune(self) -> None:
        """Delete the files that the last commit discarded."""
        for name in self.ledger.discard:
            # Never delete outside the folder: the ledger may have been edited, or come from someone else.
            leads_outside = ".." in Path(name).parts or Path(name).is_absolute()
            if not leads_outside:
                files.remove(self.path / name)


def is_reserved(name: str) -> bool:
    """Return whether a run writes a file of this name itself, so that no asset may have the name."""
    first_part = Path(name).parts[0]
    return first_part.startswith((NEWEST, LEDGER)) or first_part in _OTHER_OWN_NAMES


def has_ledger(folder: Path) -> bool:
    """Return whether the folder has a ledger.json, which makes it a run's output folder.

    The backup counts only if ds_state/ is there too, so that a folder which was emptied by hand counts as new.
    """
    if (folder / LEDGER).is_file():
        return True
    return (folder / LEDGER_COPY).is_file() and (folder / SHARDS).is_dir()


def write_assets(assets: Assets, folder: Path) -> None:
    """Write each asset into `folder`: copy it if it is a Path, and write it as text if it is a string."""
    for name, source in assets.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            shutil.copyfile(source, target)
        else:
            target.write_text(source, encoding="utf-8")


def _ledger_json(ledger: Ledger) -> str:
    """Return the ledger as the text of ledger.json."""
    return ledger.model_dump_json(indent=2) + "\n"


def _size_of(source: str | Path) -> int:
    """Return the size in bytes of an asset's file or text."""
    if isinstance(source, Path):
        return source.stat().st_size
    return len(source.encode())


def _has_same_contents(source: str | Path, target: Path) -> bool:
    """Return whether `target` already has the same contents as the asset's text or file."""
    if not target.is_file():
        return False
    if isinstance(source, Path):
        return source.samefile(target) or filecmp.cmp(source, target, shallow=False)
    return target.read_bytes() == source.encode()


def _is_within(path: Path, folders: list[Path]) -> bool:
    """Return whether the path is one of these folders, or lies below one."""
    return any(path.is_relative_to(folder) for folder in folders)
