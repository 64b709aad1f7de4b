"""The folder for what is slow to make and safe to delete: indexes of manifests, and compiled code."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ds_train.errors import UserError


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    preferred = Path(os.environ.get("DS_TRAIN_CACHE") or user_cache / "ds_train")
    temporary = Path(tempfile.gettempdir()) / f"ds_train{os.getuid()}"  # a cluster's home may be read-only
    for folder in (preferred, temporary):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise UserError("found no folder to cache in; set DS_TRAIN_CACHE")
