"""File operations that survive a crash or a power cut."""

import errno
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def flush_tree(folder: Path) -> None:
    """Force a folder and everything in it to disk."""
    for path in [*folder.rglob("*"), folder]:
        flush(path)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it to `path` once it is complete.

    With `durable`, wait until the file and its new name are on disk.
    """
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary
        if durable:
            flush(temporary)
        temporary.replace(path)
        if durable:
            flush(path.parent)  # the rename is a change to the folder
    finally:
        remove(temporary)


def unused_name(path: Path, suffix: str = "", taken: Container[str] = ()) -> Path:
    """Return `path` with the suffix added, and with a number too if that name is taken."""
    candidate = path.with_name(path.name + suffix)
    number = 1
    while candidate.exists() or candidate.name in taken:
        number += 1
        candidate = path.with_name(f"{path.name}{suffix}-{number}")
    return candidate


def rewind(path: Path, size: int) -> None:
    """Cut a file back to an earlier size, dropping what has been appended since."""
    if path.exists() and path.stat().st_size > size:
        os.truncate(path, size)
