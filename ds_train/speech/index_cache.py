"""Keeps index files in the user's cache folder, and builds one again when its manifests have changed."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from ds_train.speech import index_file
from ds_train.speech.audio import Clip
from ds_train.speech.sources.base import Manifest
from ds_train.user_cache import cache_folder

_KEEP_UNUSED_SECONDS = 30 * 24 * 3600


def open_index_file(path: Path, manifests: list[Manifest]) -> BinaryIO:
    """Of the ranks that ask at once, one builds the file and the others wait for it."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    cached = cache_folder() / f"{name}.index"
    stamp = _stamp(manifests)
    with FileLock(cached.with_suffix(".lock")):
        if not _is_current(cached, stamp):
            _remove_unused(cached.parent)
            _build(cached, manifests, stamp)
        cached.touch()
        file = cached.open("rb")
        if index_file.read_footer(file)["has_secrets"]:
            cached.unlink()  # it lasts as long as it is open, and so leaves no copy of them on the disk
        return file


def _stamp(manifests: list[Manifest]) -> str:
    """Changes when any file behind the index does, or the code that reads it."""
    entries: list[tuple] = []
    for manifest in manifests:
        entries.append((type(manifest.source).__name__, manifest.source.version))
        for file in manifest.files():
            if file.exists():
                stat = file.stat()
                entries.append((str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return repr([index_file.VERSION, entries])


def _is_current(cached: Path, stamp: str) -> bool:
    try:
        with cached.open("rb") as file:
            footer = index_file.read_footer(file)
    except (OSError, ValueError):
        return False
    if footer["stamp"] != stamp:
        return False

    # Measured lengths hold only while relative paths mean the same, and unreadable files stay so.
    if footer["cwd"] not in (None, str(Path.cwd())):
        return False
    lengths = (index_file.measure(Clip(*clip), Path(folder)) for clip, folder in footer["unreadable"])
    return all(length == index_file.UNREADABLE for length in lengths)


def _build(cached: Path, manifests: list[Manifest], stamp: str) -> None:
    # One fixed name, which the lock guards: the next build overwrites what a killed one left.
    temporary = cached.with_suffix(".tmp")
    try:
        with temporary.open("wb") as file:
            index_file.write_index(file, manifests, stamp)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(cached)
    finally:
        temporary.unlink(missing_ok=True)


def _remove_unused(folder: Path) -> None:
    for cached in folder.glob("*.index"):
        with suppress(OSError):
            if time.time() - cached.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                cached.unlink()
