"""The folder for what is slow to make and safe to delete: indexes, audio from parquet files, and compiled code."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ds_train.utils.errors import UserError

_KEEP_UNUSED_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    """Return a writable cache folder, creating it if needed. Raise a UserError if there is none.

    The folder is DS_TRAIN_CACHE if set, or else ds_train in XDG_CACHE_HOME or ~/.cache. If that is not writable, a
    folder in the system's temporary folder is used.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    preferred = Path(os.environ.get("DS_TRAIN_CACHE") or user_cache / "ds_train")
    temporary = Path(tempfile.gettempdir()) / f"ds_train{os.getuid()}"  # a cluster's home may be read-only
    for folder in (preferred, temporary):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise UserError("found no folder to cache in; set DS_TRAIN_CACHE")


def remove_unused(pattern: str) -> None:
    """Delete the cached files that match the pattern and have not been used for 30 days.

    Code that uses a cached file updates its modification time.
    """
    for cached in cache_folder().glob(pattern):
        with suppress(OSError):
            if time.time() - cached.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                cached.unlink()
