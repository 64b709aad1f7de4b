"""A compact index of manifests, built once and shared through the page cache by ranks, workers and runs.

The file holds each utterance as JSON, then the columns below, then a JSON footer and the footer's size.
"""

import hashlib
import json
import os
import tempfile
import time
from array import array
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ds_train.data import kaldi
from ds_train.data.audio import FRAMES_PER_SECOND, BadUtterance, Clip, duration, locate
from ds_train.data.manifest import Utterance, list_manifests, read_manifest
from ds_train.errors import UserError

UNREADABLE = -1  # the length of a clip that has none in the manifest, and no header to take it from

_VERSION = 1
_COLUMNS = {"ends": "q", "lines": "i", "source_len": "i", "target_len": "i"}
_UNUSED_SECONDS = 30 * 86400


class ManifestIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifests = list_manifests(path)
        # The file stays open, so that another run may replace it in the cache.
        self._file = _open_cached(path, self.manifests)
        footer = _footer(self._file)
        self.boundaries: list[int] = footer["boundaries"]  # where each manifest starts, and the last ends
        self.fingerprint: str = footer["fingerprint"]
        if not len(self):
            raise UserError(f"{path} holds no utterance")
        self._offsets: dict[str, int] = footer["columns"]
        self.source_len, self.target_len = (
            np.memmap(self._file, np.int32, "r", self._offsets[name], len(self))
            for name in ("source_len", "target_len")
        )

    def __len__(self) -> int:
        return self.boundaries[-1]

    def __getitem__(self, row: int) -> Utterance:
        start, end = self._cell("ends", row - 1) if row else 0, self._cell("ends", row)
        return Utterance(*json.loads(os.pread(self._file.fileno(), end - start, start)))

    def place(self, row: int) -> tuple[Path, int]:
        """The file and line that the row came from."""
        manifest = self.manifests[bisect_right(self.boundaries, row) - 1]
        return kaldi.listing(manifest) if manifest.is_dir() else manifest, self._cell("lines", row)

    def clip(self, row: int) -> Clip:
        return _clip(self[row], self.place(row)[0].parent)

    def _cell(self, column: str, row: int) -> int:
        # Reading, unlike mapping, does not make each worker's resident memory grow through the epoch.
        cell = array(_COLUMNS[column])
        cell.frombytes(os.pread(self._file.fileno(), cell.itemsize, self._offsets[column] + int(row) * cell.itemsize))
        return cell[0]


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ds_train"
    for folder in (
        Path(os.environ.get("DS_TRAIN_CACHE") or home),
        Path(tempfile.gettempdir()) / f"ds_train{os.getuid()}",
    ):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise UserError("found no folder to cache the index in; set DS_TRAIN_CACHE")


def _clip(utterance: Utterance, folder: Path) -> Clip:
    return Clip(locate(utterance.source, folder), utterance.start, utterance.end)


def _open_cached(path: Path, manifests: list[Path]) -> BinaryIO:
    cached = cache_folder() / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]}.index"
    files = [
        file for place in manifests for file in ([place / name for name in kaldi.FILES] if place.is_dir() else [place])
    ]
    stats = [(str(file.resolve()), file.stat()) for file in files if file.exists()]
    stamp = repr([_VERSION, [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]])
    with FileLock(cached.with_suffix(".lock")):
        if not _is_current(cached, stamp):
            _forget_unused(cached.parent)
            temporary = cached.with_suffix(".tmp")
            try:
                with temporary.open("wb") as file:
                    _build(file, manifests, stamp)
                    file.flush()
                    os.fsync(file.fileno())
                temporary.replace(cached)
            finally:
                temporary.unlink(missing_ok=True)
        cached.touch()
        return cached.open("rb")


def _is_current(cached: Path, stamp: str) -> bool:
    try:
        with cached.open("rb") as file:
            footer = _footer(file)
    except (OSError, ValueError):
        return False
    # Lengths from headers hold only while relative paths mean the same, and unreadable files stay so.
    return (
        footer["stamp"] == stamp
        and footer["cwd"] in (None, str(Path.cwd()))
        and all(_frames(_clip(Utterance(*row), Path(folder))) == UNREADABLE for row, folder in footer["unreadable"])
    )


def _forget_unused(folder: Path) -> None:
    for cached in folder.glob("*.index"):
        with suppress(OSError):
            if time.time() - cached.stat().st_mtime > _UNUSED_SECONDS:
                cached.unlink()


def _footer(file: BinaryIO) -> dict:
    file.seek(-8, os.SEEK_END)
    file.seek(-8 - int.from_bytes(file.read(8), "little") % 2**40, os.SEEK_END)
    return json.loads(file.read()[:-8])


def _frames(clip: Clip) -> int:
    try:
        return int(duration(clip) * FRAMES_PER_SECOND + 1e-6)
    except BadUtterance:
        return UNREADABLE


def _build(file: BinaryIO, manifests: list[Path], stamp: str) -> None:
    columns = {name: array(code) for name, code in _COLUMNS.items()}
    ends, lines, source_len, target_len = columns.values()
    boundaries, unreadable, cwd, written = [0], [], None, 0
    # Paths are not in the fingerprint: a corpus that has moved is the same corpus.
    fingerprint = hashlib.sha256()
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    for manifest in manifests:
        folder = manifest if manifest.is_dir() else manifest.parent
        rows = tqdm(
            read_manifest(manifest), f"indexing {manifest.name}", unit=" lines", delay=2, leave=False, disable=None
        )
        for line, utterance in rows:
            frames = utterance.source_len
            if frames is None:
                frames = _frames(_clip(utterance, folder))
                cwd = cwd if Path(utterance.source).is_absolute() else str(Path.cwd())
                if frames == UNREADABLE:
                    unreadable.append((utterance, str(folder.resolve())))
            written += file.write(encode(utterance).encode(errors="surrogatepass"))
            fingerprint.update(f"{utterance.key}\0{utterance.target}\0{frames}\0".encode(errors="surrogatepass"))
            ends.append(written)
            lines.append(line)
            source_len.append(frames)
            target_len.append(utterance.target_len)
        boundaries.append(len(ends))
    offsets = {}
    file.write(bytes(-written % 8))
    for name, column in columns.items():
        offsets[name] = file.tell()
        column.tofile(file)
    footer = {"stamp": stamp, "cwd": cwd, "unreadable": unreadable, "boundaries": boundaries, "columns": offsets}
    encoded = json.dumps(footer | {"fingerprint": fingerprint.hexdigest()}).encode()
    file.write(encoded + len(encoded).to_bytes(8, "little"))
