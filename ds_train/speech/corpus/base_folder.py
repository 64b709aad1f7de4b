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
    """Resolves the relative audio paths of one manifest, by choosing among the folders where they may start.

    The candidates are the format's usual folders, the current folder, and the folders above the manifest. One is chosen
    for the whole manifest, so that a missing clip is not replaced by a file of the same name in another corpus.
    """

    def __init__(self, listing: Path, usual: Sequence[Path], *, is_defined: bool = False) -> None:
        """Start with no folder chosen.

        Set `is_defined` if the format fixes the folder: a file of the same name in the current folder is then not
        ambiguous.
        """
        self._is_defined = is_defined
        self._usual = list(usual)
        self._listing = listing
        self.choice: int | None = None  # the chosen folder's position among the candidates

    @property
    def chosen(self) -> Path | None:
        """The folder that `choose` picked, or None if it found none of the paths."""
        if self.choice is None:
            return None
        return self._candidates()[self.choice]

    def choose(self, sample: Sequence[str]) -> None:
        """Set the base folder for relative paths: the candidate that holds the most of these paths, the first on a tie.

        Raise a UserError if a path could mean two different files, unless the manifest's format defines the folder.
        """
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
                self._refuse_ambiguous_path(path)

    def locate(self, path: str) -> str:
        """Return the path of the file that a manifest's `path` means. URLs and absolute paths are returned unchanged.

        If there is no such file, return the path where the file was expected, for the error message.
        """
        if is_url(path) or (path.startswith("/") and "\\" not in path):
            return path
        searched = self._search_order()
        for folder in searched:
            found = _find(path, folder)
            if found is not None:
                return found
        if Path() in searched:
            return path
        return str(searched[0] / path)

    def _refuse_ambiguous_path(self, path: str) -> None:
        """Raise a UserError if the path means one file in the current folder, and another near the manifest."""
        here = _find(path, Path())
        if here is None:
            return
        own_folder = self._listing.absolute().parent
        folders = [*(folder for folder in self._usual if folder != Path()), own_folder, *own_folder.parents]
        there = next(filter(None, (_find(path, folder) for folder in folders)), None)
        if there is not None and not _have_same_contents(file_of(here), file_of(there)):
            raise UserError(
                f"{self._listing}: {path} could be either of two different files:\n"
                f"  {Path(here).absolute()}\n  {Path(there).absolute()}\n"
                "  Write absolute paths in the manifest, or start from another folder."
            )

    def _candidates(self) -> list[Path]:
        """Return all folders where relative paths may start, in order of preference."""
        own_folder = Path(os.path.abspath(self._listing.parent))  # noqa: PTH100  (`resolve` would follow symbolic links)
        return [*self._usual, Path(), *own_folder.parents]

    def _search_order(self) -> list[Path]:
        """Return the folders in which `locate` looks, with the chosen one first.

        If that is a usual folder the other usual ones follow, because a manifest may mix paths from them.
        """
        if self.choice is None:
            return self._usual
        if self.choice < len(self._usual):
            return [self._usual[self.choice], *self._usual]
        return [self._candidates()[self.choice]]


def sample_of_relative(paths: Iterable[str]) -> list[str]:
    """Return an evenly spaced sample of the relative paths among `paths`."""
    relative = [path for path in paths if path and path[0] not in "/~" and not is_url(path)]
    return [relative[number] for number in evenly_spaced(len(relative), _SAMPLE_SIZE)]


def _have_same_contents(one: str, other: str) -> bool:
    """Return whether two paths are the same file, or files with the same contents."""
    try:
        return Path(one).samefile(other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _find(path: str, folder: Path) -> str | None:
    """Return `path` joined to `folder` if that exists, or else None. Backslashes are also tried as slashes."""
    # The manifest may have been written on Windows.
    for spelling in dict.fromkeys([path, path.replace("\\", "/")]):
        located = str(folder / os.path.expanduser(spelling))  # noqa: PTH111  (pathlib fails for an unknown user)
        if exists(located):
            return located
    return None
