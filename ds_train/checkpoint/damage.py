"""Checks whether the files that a run wrote are intact. Each check returns a description of the damage, or None."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from ds_train.utils.errors import one_line

_ERRORS_OF_A_DAMAGED_ZIP = (OSError, zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError, EOFError)


def check_tensor_file(path: Path) -> str | None:
    """Verify the checksums in a file that torch wrote. Return a message if it is missing or damaged, or else None.

    This reads the whole file.
    """
    damage = quick_check(path)
    if damage:
        return damage
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return f"{path.name} fails its checksum"
    except _ERRORS_OF_A_DAMAGED_ZIP as error:
        return f"{path.name} cannot be read: {one_line(error)}"
    return None


def quick_check(path: Path) -> str | None:
    """Return a message if a file that torch wrote is missing or truncated, or else None. This reads only its end."""
    if not path.is_file():
        return f"{path.name} is missing"
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                return f"{path.name} is cut short"
    except OSError as error:
        return f"{path.name} cannot be read: {one_line(error)}"
    return None


def check_shards(folder: Path, sizes: Iterable[tuple[str, int]]) -> str | None:
    """Verify the sizes and checksums of a DeepSpeed checkpoint's files. Describe the first damage, or return None.

    `sizes` gives each file's name and the size that it was written with.
    """
    for name, size in sizes:
        path = folder / name
        if path.is_file() and path.stat().st_size != size:
            return f"{name} has the wrong size"
        damage = check_tensor_file(path)
        if damage:
            return damage
    return None


def check_asset(path: Path, written_size: int | None) -> str | None:
    """Return a message if a file that goes with the weights, such as the recipe, is missing, empty or truncated.

    Otherwise return None. `written_size` is None for earlier releases, which did not record it.
    """
    if not path.is_file():
        return f"{path} is missing"
    size = path.stat().st_size
    if size == 0 and written_size != 0:
        return f"{path} is empty"
    if written_size and size < written_size and not _may_have_been_edited(path):
        return f"{path} is cut short"
    return None


def _may_have_been_edited(path: Path) -> bool:
    """Return whether a file that has become shorter may have been edited by the user, and not truncated.

    Users edit the code and the recipe. Truncated code fails to load anyway, and a truncated recipe lacks its last key.
    """
    if path.suffix == ".yaml":
        return b"\ninit_param:" in path.read_bytes()
    return path.suffix == ".py"
