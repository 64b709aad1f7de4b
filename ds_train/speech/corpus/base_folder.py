"""Finds the folder from which a manifest's relative paths start."""

import filecmp
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ds_train.data.dataset import evenly_spaced
from ds_train.speech.audio.clips import exists, file_of, is_url
from ds_train.utils.errors import UserError

_SAMPLE_SIZE = 16


class Folders:
    """The places where one file's relative paths may start: the usual ones, and then those that are further off.

    One is chosen for the whole file, so that a missing clip is not replaced by its namesake in another corpus.
    """

    def __init__(self, listing: Path, usual: Sequence[Path], *, is_defined: bool = False) -> None:
        """`is_defined` says that the format fixes the folder, so a namesake in the current one is no rival."""
        self._is_defined = is_defined
        self._usual = list(usual)
        self._listing = listing
        self.choice: int | None = None

    @property
    def chosen(self) -> Path | None:
        if self.choice is None:
            return None
        return self._candidates()[self.choice]

    def choose(self, sample: Sequence[str]) -> None:
        """The first of the folders that hold the most of these paths."""
        self.choice = None
        most = 0
        for number, folder in enumerate(self._candidates()):
            if most == len(sample):
                break
            found = sum(_find(path, folder) is not None for path in sample)
            if found > most:
                most = found
                self.choice = number
        if not self._is_defined:
            for path in sample:
                self._refuse_namesakes(path)

    def locate(self, path: str) -> str:
        """A path that is not found is given as it would be in the folder, for the error to quote."""
        if is_url(path) or (path.startswith("/") and "\\" not in path):
            return path
        searched = self._searched()
        for folder in searched:
            found = _find(path, folder)
            if found is not None:
                return found
        if Path() in searched:
            return path
        return str(searched[0] / path)

    def _refuse_namesakes(self, path: str) -> None:
        """Refuse a path that leads to one file from the current folder, and to another from the manifest's side."""
        here = _find(path, Path())
        if here is None:
            return
        own_folder = self._listing.absolute().parent
        folders = [*(folder for folder in self._usual if folder != Path()), own_folder, *own_folder.parents]
        there = next(filter(None, (_find(path, folder) for folder in folders)), None)
        if there is not None and not _are_alike(file_of(here), file_of(there)):
            raise UserError(
                f"{self._listing}: {path} could be either of two different files:\n"
                f"  {Path(here).absolute()}\n  {Path(there).absolute()}\n"
                "  Write absolute paths in the manifest, or start from another folder."
            )

    def _candidates(self) -> list[Path]:
        own_folder = Path(os.path.abspath(self._listing.parent))  # noqa: PTH100  (`resolve` would follow a link away)
        return [*self._usual, Path(), *own_folder.parents]

    def _searched(self) -> list[Path]:
        """A manifest may mix paths from the usual folders."""
        if self.choice is None:
            return self._usual
        if self.choice < len(self._usual):
            return [self._usual[self.choice], *self._usual]
        return [self._candidates()[self.choice]]


def sample_of_relative(paths: Iterable[str]) -> list[str]:
    relative = [path for path in paths if path and path[0] not in "/~" and not is_url(path)]
    return [relative[number] for number in evenly_spaced(len(relative), _SAMPLE_SIZE)]


def _are_alike(one: str, other: str) -> bool:
    try:
        return Path(one).samefile(other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _find(path: str, folder: Path) -> str | None:
    # The manifest may have been written on Windows.
    for spelling in dict.fromkeys([path, path.replace("\\", "/")]):
        located = str(folder / os.path.expanduser(spelling))  # noqa: PTH111  (`Path`'s fails for an unknown user)
        if exists(located):
            return located
    return None
