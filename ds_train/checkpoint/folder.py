"""An output folder, changed only by commits.

A commit's files are written under `.staging-{commit}/`, laid out like the folder. Replacing ledger.json is the
commit. What follows, moving the files into place and pruning, needs no disk space, and the next start finishes
it if it was cut short.
"""

import errno
import fcntl
import filecmp
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ds_train.checkpoint import files
from ds_train.checkpoint.ledger import SHARDS, Ledger
from ds_train.errors import UserError
from ds_train.log import log

LEDGER = "ledger.json"
NEWEST = "model.pt"
BEST = "model.pt.best"
METRICS = "metrics.jsonl"
LATEST = f"{SHARDS}/latest"

Assets = Mapping[str, str | Path]  # name in the folder -> text to write, or a file to copy


def checkpoint_name(epoch: int, step_in_epoch: int) -> str:
    return f"model.pt.ep{epoch}.{step_in_epoch}" if step_in_epoch else f"model.pt.ep{epoch}"


def average_name(count: int) -> str:
    return f"model.pt.avg{count}"


class FolderInUse(UserError):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger()
        self.reload()

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not (path / LEDGER).is_file():
            raise UserError(f"{path} is not an output folder of ds-train: it has no {LEDGER}")
        return cls(path)

    def reload(self) -> None:
        ledger = self.path / LEDGER
        self.ledger = Ledger.parse(ledger.read_bytes(), str(ledger)) if ledger.exists() else Ledger()

    def recipe(self) -> dict[str, Any]:
        """Empty for a run that was not started from one."""
        config = self.path / "config.yaml"
        return yaml.safe_load(config.read_text(encoding="utf-8")) if config.exists() else {}

    def locate(self, name: str) -> Path:
        """Where a committed file is, also if its commit was cut short."""
        staged = self._staging(self.ledger.commit) / name
        return staged if staged.exists() else self.path / name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Own the folder. The lock ends with the process, and loader workers do not inherit it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"cannot write to output_dir {self.path}: {error.strerror}") from error
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise FolderInUse(
                        f"another run is using {self.path}. Stop it, or set another output_dir."
                    ) from None
                log.warning(f"{self.path} cannot be locked ({error.strerror}): start only one run in it at a time")
            self.reload()
            self.finish_commit()
            for leftover in self.path.glob(".*.partial"):
                files.remove(leftover)
            yield

    @property
    def staging(self) -> Path:
        """Where the next commit's files go."""
        return self._staging(self.ledger.commit + 1)

    def commit(self, ledger: Ledger) -> None:
        self.staging.mkdir(exist_ok=True)
        if ledger.resume[:1] != self.ledger.resume[:1]:
            write_assets({LATEST: ledger.resume[0].tag}, self.staging)
        files.flush_tree(self.staging)
        ledger = ledger.updated(commit=self.ledger.commit + 1)
        with files.atomic_write(self.path / LEDGER) as temporary:
            temporary.write_text(ledger.model_dump_json(indent=2) + "\n", encoding="utf-8")
        self.ledger = ledger
        self.finish_commit()

    def draft(self) -> Ledger:
        """The ledger to build the next commit from."""
        return self.ledger.updated(discard=())

    def finish_commit(self) -> None:
        """Finish the last commit, and clear what was never committed."""
        staged = self._staging(self.ledger.commit)
        if staged.exists():
            self._publish(staged)
        for leftover in self.path.glob(".staging-*"):
            files.remove(leftover)

    def add_assets(self, assets: Assets) -> None:
        changed = {name: source for name, source in assets.items() if not _is_same(source, self.path / name)}
        if changed or tuple(assets) != self.ledger.assets or not self.ledger.commit:
            self.set_aside(name for name in changed if name not in self.ledger.assets)
            write_assets(changed, self.staging)
            self.commit(self.draft().updated(assets=tuple(assets)))

    def set_aside(self, names: Iterable[str]) -> None:
        """Never overwrite a file that we did not write."""
        for path in (self.path / name for name in names):
            if path.exists():
                moved = path.rename(files.unused_name(path, ".orig"))
                log.warning(f"{path} was not written by this run, and is now {moved.name}")

    def _staging(self, commit: int) -> Path:
        return self.path / f".staging-{commit}"

    def _publish(self, staged: Path) -> None:
        shards = sorted((staged / SHARDS).glob("checkpoint-*"))
        for source in [*shards, *(path for path in staged.rglob("*") if not _is_within(path, shards))]:
            target = self.path / source.relative_to(staged)
            if source.is_dir() and source not in shards:
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                source.replace(target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                raise UserError(f"{target.parent} must be on the same file system as {self.path}") from error
            files.flush(target.parent)
        for name in self.ledger.discard:
            if ".." not in Path(name).parts and not Path(name).is_absolute():
                files.remove(self.path / name)


def write_assets(assets: Assets, folder: Path) -> None:
    for name, source in assets.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            shutil.copyfile(source, target)
        else:
            target.write_text(source, encoding="utf-8")


def _is_same(source: str | Path, target: Path) -> bool:
    if not target.is_file():
        return False
    if isinstance(source, Path):
        return source.samefile(target) or filecmp.cmp(source, target, shallow=False)
    return target.read_bytes() == source.encode()


def _is_within(path: Path, folders: list[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
