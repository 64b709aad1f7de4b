"""Keeps index files in the user's cache folder, and builds one again when what it was built from has changed."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from ds_train.errors import UserError
from ds_train.log import log
from ds_train.speech import index_file
from ds_train.speech.clips import Clip
from ds_train.speech.measuring import UNREADABLE, Measurement, first_changed
from ds_train.speech.sources.base import Manifest, ReadOptions
from ds_train.user_cache import cache_folder, remove_unused


def cached_path(path: Path, options: ReadOptions) -> Path:
    name = hashlib.sha256(os.fsencode(path.resolve()) + ascii(options).encode()).hexdigest()[:32]
    return cache_folder() / f"{name}.index"


def open_index_file(cached: Path, manifests: list[Manifest], options: ReadOptions) -> BinaryIO:
    """Of the ranks that ask at once, one builds the file and the others wait for it."""
    with FileLock(cached.with_suffix(".lock")):
        _prepare(manifests)
        stamp = _stamp(manifests)
        if not _is_current(cached, stamp, manifests, options):
            remove_unused("*.index")
            _build(cached, manifests, stamp, options)
        cached.touch()
        file = cached.open("rb")
        if index_file.read_footer(file)["has_secrets"]:
            cached.unlink()  # it lasts as long as it is open, and so leaves no copy of them on the disk
        return file


def forget(cached: Path) -> None:
    """The next start builds it again. Those that have it open keep theirs."""
    with FileLock(cached.with_suffix(".lock")):
        cached.unlink(missing_ok=True)


def _prepare(manifests: list[Manifest]) -> None:
    for source in dict.fromkeys(manifest.source for manifest in manifests):
        source.prepare([manifest.path for manifest in manifests if manifest.source is source])


def _stamp(manifests: list[Manifest]) -> str:
    """Changes when any file behind the index does, or the code that reads it."""
    stamp = hashlib.sha256(ascii((index_file.VERSION, cache_folder())).encode())
    for manifest in manifests:
        stamp.update(f"{type(manifest.source).__name__} {manifest.source.version}".encode())
        for file in manifest.files():
            if file.exists():
                stat = file.stat()
                stamp.update(ascii((file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return stamp.hexdigest()


def _is_current(cached: Path, stamp: str, manifests: list[Manifest], options: ReadOptions) -> bool:
    try:
        with cached.open("rb") as file:
            footer = index_file.read_footer(file)
    except (OSError, ValueError):
        return False
    if footer["stamp"] != stamp:
        return False

    # Measured lengths hold only while relative paths mean the same, and the audio stays as it was.
    all_folders = [manifest.folders() for manifest in manifests]
    for folders, (sample, choice) in zip(all_folders, footer["folders"], strict=True):
        folders.choose(sample)
        if folders.choice != choice:
            return False
    kept = [Measurement(manifest, Clip(*clip), frames) for manifest, clip, frames in footer["measurements"]]
    changed = first_changed(kept, all_folders, options.raw_rate)
    if changed and changed.frames != UNREADABLE:
        listing = manifests[changed.manifest].listing
        log.warning(f"{listing}: {changed.clip.name} has changed since it was measured, so all are measured again")
    return changed is None


def _build(cached: Path, manifests: list[Manifest], stamp: str, options: ReadOptions) -> None:
    # One fixed name, which the lock guards: the next build overwrites what a killed one left.
    temporary = cached.with_suffix(".tmp")
    try:
        with temporary.open("w+b") as file:
            index_file.write_index(file, manifests, stamp, options)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(cached)
    except OSError as error:
        raise UserError(f"cannot index {manifests[0].path}: {error}. DS_TRAIN_CACHE names the cache folder.") from error
    finally:
        temporary.unlink(missing_ok=True)
