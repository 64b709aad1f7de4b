"""Random access to the utterances of any corpus format, without holding them in memory.

Keeps index files in the user's cache folder, and builds one again when what it was built from has changed.
"""

import hashlib
import os
from bisect import bisect_right
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from msgspec import structs

from ds_train.data.dataset import Location
from ds_train.speech.audio.clips import Clip
from ds_train.speech.corpus import index_file, shards
from ds_train.speech.corpus.formats import find_manifests
from ds_train.speech.corpus.measuring import UNREADABLE, Measurement, first_changed
from ds_train.speech.corpus.notes import DroppedRow, plain_name
from ds_train.speech.corpus.source import USUAL_OPTIONS, Manifest, ReadOptions, Utterance
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, warn_once
from ds_train.utils.text import counted
from ds_train.utils.user_cache import cache_folder, remove_unused

_FOLDERS_LOGGED = 3


class ManifestIndex:
    """The utterances that one path in a recipe stands for, by row.

    They lie in a cached file, which ranks, loader workers and later runs share through the page cache.
    """

    def __init__(self, path: Path, options: ReadOptions = USUAL_OPTIONS) -> None:
        self.path = path
        self.options = options
        manifests = find_manifests(path, options)
        self._manifests = manifests
        self.manifest_paths = [manifest.path for manifest in manifests]
        self._listings = [manifest.listing for manifest in manifests]
        self._cached = cached_path(path, options)
        # The file stays open, so that another run may replace it in the cache.
        self._file = open_index_file(self._cached, manifests, options)

        footer = index_file.read_footer(self._file)
        self.boundaries = footer["boundaries"]
        self.fingerprint = footer["fingerprint"]
        self.contents_fingerprint = footer["contents_fingerprint"]
        self._column_offsets = footer["columns"]
        self.columns = footer["roles"]  # for each manifest, the role of each of its columns
        self.dropped_counts = footer["dropped_counts"]
        self.ignored_spans = footer["ignored_spans"]
        self._dropped_place = footer["dropped"]
        if len(self) == 0:
            raise UserError("; ".join([f"{path} holds no utterance", *self.dropped_counts]))
        self.source_len = self._map_column("source_len")
        self.target_len = self._map_column("target_len")
        self.audio_len = self.source_len

        self._folders = [manifest.folders() for manifest in manifests]
        for folders, (_, choice) in zip(self._folders, footer["folders"], strict=True):
            folders.choice = choice
        self._log_folders()
        self._warn_of_columns_not_found()
        self._warn_of_dropped_rows()
        for missing in self.missing_shards():
            warn_once(missing)

    def __len__(self) -> int:
        return self.boundaries[-1]

    def __getitem__(self, row: int) -> Utterance:
        start = 0
        if row > 0:
            start = self._read_cell("ends", row - 1)
        end = self._read_cell("ends", row)
        return index_file.decode_utterance(os.pread(self._file.fileno(), end - start, start))

    def location(self, row: int) -> Location:
        listing = self._listings[self._manifest_of(row)]
        return Location(self[row].key, str(listing), self._read_cell("lines", row) or None)

    def fields(self, row: int) -> dict[str, str]:
        return self[row].fields

    def columns_of(self, row: int) -> dict[str, str]:
        """Return the role of each column of the manifest that lists this row."""
        return self.columns[self._manifest_of(row)]

    def missing_shards(self) -> list[str]:
        """Describe the shards that a glob leaves out, going by names such as `train-00000-of-00003`."""
        if self.path.expanduser().is_file():
            return []
        return [
            f"{line}, so only a part of the corpus is used" for line in shards.describe_missing(self.manifest_paths)
        ]

    def clip(self, row: int) -> Clip:
        clip = self[row].clip
        return structs.replace(clip, path=self.locate(row, clip.path))

    def locate(self, row: int, path: str) -> str:
        """Where a path that this row names leads."""
        return self._folders[self._manifest_of(row)].locate(path)

    def files(self) -> list[Path]:
        """List the files that the utterances were read from, without the audio that those name."""
        return [file for manifest in self._manifests for file in manifest.files() if file.exists()]

    def dropped(self) -> list[DroppedRow]:
        """List the rows of those files that give no utterance."""
        return index_file.read_dropped(self._file, self._dropped_place)

    def forget(self) -> None:
        """Have the next start measure the audio again."""
        forget(self._cached)

    def _manifest_of(self, row: int) -> int:
        return bisect_right(self.boundaries, row) - 1

    def _log_folders(self) -> None:
        chosen = list(dict.fromkeys(folders.chosen.resolve() for folders in self._folders if folders.chosen))
        if not chosen:
            return
        names = ", ".join(map(str, chosen[:_FOLDERS_LOGGED]))
        if len(chosen) > _FOLDERS_LOGGED:
            names += f" and {len(chosen) - _FOLDERS_LOGGED:,} more"
        log.info(f"paths   in {self.path} start from {names}")

    def _warn_of_columns_not_found(self) -> None:
        """One setting serves all the sets of a run, and some of those may have the usual names."""
        for role, name in self.options.columns.items():
            for listing, columns in zip(self._listings, self.columns, strict=True):
                used = [column for column, its_role in columns.items() if its_role == role]
                if name and used and plain_name(name) not in map(plain_name, columns):
                    warn_once(f"{listing} has no column {name} (dataset_conf.columns.{role}), so {used[0]} is used")
                    break

    def _warn_of_dropped_rows(self) -> None:
        if not self.dropped_counts:
            return
        first_rows = {row.reason: row for row in reversed(self.dropped())}
        for reason, count in self.dropped_counts.items():
            first = first_rows[reason]
            example = f"{first.key} in {first.file}" + (f", line {first.line}" if first.line else "")
            log.warning(f"{self.path}: {counted(count, 'row')} left out, because {reason}; the first is {example}")

    def _map_column(self, column: str) -> np.ndarray:
        mapped = np.memmap(self._file, np.int32, "r", self._column_offsets[column], len(self))
        return mapped.view(np.ndarray)  # a memmap is slow to index

    def _read_cell(self, column: str, row: int) -> int:
        # Reading, unlike mapping, does not make each worker's resident memory grow through the epoch.
        return index_file.read_cell(self._file, column, self._column_offsets[column], row)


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
