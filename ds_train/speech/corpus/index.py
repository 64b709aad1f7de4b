"""Random access to the utterances of any corpus format, without holding them in memory.

The index is a file in the user's cache folder. It is built again when the files that it was built from change.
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
from ds_train.utils.files import atomic_write
from ds_train.utils.log import log, warn_once
from ds_train.utils.text import counted
from ds_train.utils.user_cache import cache_folder, remove_unused

_FOLDERS_LOGGED = 3


class ManifestIndex:
    """The utterances of one data path in a recipe, by row number.

    They are stored in a cached file, which ranks, loader workers and later runs share through the page cache.
    """

    def __init__(
        self, path: Path, options: ReadOptions = USUAL_OPTIONS, rows: np.ndarray | None = None, *, reports: bool = True
    ) -> None:
        """Open the cached index of a manifest, a folder or a glob, and build it first if needed.

        With `rows`, which must be sorted, only those rows of the corpus are in this index. Without `reports`, nothing
        is logged about the corpus, because it will be opened again. Raise a UserError if it is malformed or empty.
        """
        self.path = path
        self._rows: np.ndarray | None = None
        self.options = options
        manifests = find_manifests(path, options)
        self._manifests = manifests
        self.manifest_paths = [manifest.path for manifest in manifests]
        self._listings = [manifest.listing for manifest in manifests]
        self._cached = cached_path(path, options)
        # The file is kept open, so it stays readable even if another run replaces it in the cache.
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
        if rows is not None:
            self._keep_only(rows)
        self.audio_len = self.source_len

        self._folders = [manifest.folders() for manifest in manifests]
        for folders, (_, choice) in zip(self._folders, footer["folders"], strict=True):
            folders.choice = choice
        if rows is not None or not reports:  # to choose the rows, the whole corpus has been opened before
            return
        self._log_folders()
        self._warn_of_columns_not_found()
        self._warn_of_dropped_rows()
        for missing in self.missing_shards():
            warn_once(missing)

    def __len__(self) -> int:
        return self.boundaries[-1]

    def __getitem__(self, row: int) -> Utterance:
        row = self._row_in_file(row)
        start = 0
        if row > 0:
            start = self._read_cell("ends", row - 1)
        end = self._read_cell("ends", row)
        return index_file.decode_utterance(os.pread(self._file.fileno(), end - start, start))

    def location(self, row: int) -> Location:
        """Return a `Location` with the utterance's key, and the manifest and line that list the utterance."""
        listing = self._listings[self._manifest_of(row)]
        return Location(self[row].key, str(listing), self._read_cell("lines", self._row_in_file(row)) or None)

    def fields(self, row: int) -> dict[str, str]:
        """Return the utterance's other fields in the corpus, such as its speaker."""
        return self[row].fields

    def columns_of(self, row: int) -> dict[str, str]:
        """Return a dict from column name to role, such as "target", for the manifest that lists this row."""
        return self.columns[self._manifest_of(row)]

    def missing_shards(self) -> list[str]:
        """Return a warning for each incomplete series of corpus files, such as `train-00000-of-00003`."""
        if self.path.expanduser().is_file():
            return []
        return [
            f"{line}, so only a part of the corpus is used" for line in shards.describe_missing(self.manifest_paths)
        ]

    def clip(self, row: int) -> Clip:
        """Return the row's clip, with a relative path resolved."""
        clip = self[row].clip
        return structs.replace(clip, path=self.locate(row, clip.path))

    def locate(self, row: int, path: str) -> str:
        """Resolve a path that this row names, using the base folder of the row's manifest."""
        return self._folders[self._manifest_of(row)].locate(path)

    def files(self) -> list[Path]:
        """Return the files that the utterances were read from, but not the audio files that those name."""
        return [file for manifest in self._manifests for file in manifest.files() if file.exists()]

    def dropped(self) -> list[DroppedRow]:
        """Return the rows of the corpus's files that give no utterance, each with its reason."""
        return index_file.read_dropped(self._file, self._dropped_place)

    def forget(self) -> None:
        """Delete the corpus's cached index file, so that the next start measures the audio again.

        Processes that have it open can still read it.
        """
        with FileLock(self._cached.with_suffix(".lock")):
            self._cached.unlink(missing_ok=True)

    def _keep_only(self, rows: np.ndarray) -> None:
        """Leave out all but these rows. The fingerprints then depend on these rows alone."""
        self._rows = rows
        self.boundaries = np.searchsorted(rows, self.boundaries).tolist()
        self.source_len, self.target_len = self.source_len[rows], self.target_len[rows]
        in_order, in_any_order = hashlib.sha256(), 0
        for row, frames in enumerate(self.source_len.tolist()):
            contents = index_file.hash_contents(self[row], frames)
            in_order.update(f"{contents:x},".encode())
            in_any_order += contents
        self.fingerprint, self.contents_fingerprint = in_order.hexdigest(), f"{in_any_order:x}"

    def _row_in_file(self, row: int) -> int:
        """Return a row's number in the whole corpus."""
        return row if self._rows is None else int(self._rows[row])

    def _manifest_of(self, row: int) -> int:
        """Return the position of the manifest that lists this row."""
        return bisect_right(self.boundaries, row) - 1

    def _log_folders(self) -> None:
        """Log the folders from which the relative audio paths start."""
        chosen = list(dict.fromkeys(folders.chosen.resolve() for folders in self._folders if folders.chosen))
        if not chosen:
            return
        names = ", ".join(map(str, chosen[:_FOLDERS_LOGGED]))
        if len(chosen) > _FOLDERS_LOGGED:
            names += f" and {len(chosen) - _FOLDERS_LOGGED:,} more"
        log.info(f"paths   in {self.path} start from {names}")

    def _warn_of_columns_not_found(self) -> None:
        """Warn if a manifest lacks a column that `dataset_conf.columns` names, and a usual one is used instead.

        This is not an error, because the setting applies to all sets of a run, and some may have the usual names.
        """
        for role, name in self.options.columns.items():
            for listing, columns in zip(self._listings, self.columns, strict=True):
                used = [column for column, its_role in columns.items() if its_role == role]
                if name and used and plain_name(name) not in map(plain_name, columns):
                    warn_once(f"{listing} has no column {name} (dataset_conf.columns.{role}), so {used[0]} is used")
                    break

    def _warn_of_dropped_rows(self) -> None:
        """Log one warning for each reason why rows were dropped, with a count and an example."""
        if not self.dropped_counts:
            return
        first_rows = {row.reason: row for row in reversed(self.dropped())}
        for reason, count in self.dropped_counts.items():
            first = first_rows[reason]
            example = f"{first.key} in {first.file}" + (f", line {first.line}" if first.line else "")
            log.warning(f"{self.path}: {counted(count, 'row')} left out, because {reason}; the first is {example}")

    def _map_column(self, column: str) -> np.ndarray:
        """Return an int32 column of the index file as a read-only, memory-mapped array."""
        mapped = np.memmap(self._file, np.int32, "r", self._column_offsets[column], len(self))
        return mapped.view(np.ndarray)  # a memmap is slow to index

    def _read_cell(self, column: str, row: int) -> int:
        """Read one row's number from a column of the index file."""
        # Reading, unlike mapping, does not make each worker's resident memory grow through the epoch.
        return index_file.read_cell(self._file, column, self._column_offsets[column], row)


def cached_path(path: Path, options: ReadOptions) -> Path:
    """Return the path of the cached utterance index for this data path and these reading options."""
    name = hashlib.sha256(os.fsencode(path.resolve()) + ascii(options).encode()).hexdigest()[:32]
    return cache_folder() / f"{name}.index"


def open_index_file(cached: Path, manifests: list[Manifest], options: ReadOptions) -> BinaryIO:
    """Open a corpus's cached index file, and build it first if it is missing or out of date.

    If several ranks call this at once, one builds the file and the others wait. An index that holds a URL's password or
    query is deleted once it is open.
    """
    with FileLock(cached.with_suffix(".lock")):
        _prepare_sources(manifests)
        stamp = _stamp(manifests)
        if not _is_current(cached, stamp, manifests, options):
            remove_unused("*.index")
            _build(cached, manifests, stamp, options)
        cached.touch()
        file = cached.open("rb")
        if index_file.read_footer(file)["has_secrets"]:
            cached.unlink()  # the open file stays readable, and no secret is left on the disk
        return file


def _prepare_sources(manifests: list[Manifest]) -> None:
    """Let each corpus format create the extra files that its manifests need, such as a copy of parquet audio."""
    for source in dict.fromkeys(manifest.source for manifest in manifests):
        source.prepare([manifest.path for manifest in manifests if manifest.source is source])


def _stamp(manifests: list[Manifest]) -> str:
    """Return a hash that changes when any of the manifests' files changes, or the version of their reader."""
    stamp = hashlib.sha256(ascii((index_file.VERSION, cache_folder())).encode())
    for manifest in manifests:
        stamp.update(f"{type(manifest.source).__name__} {manifest.source.version}".encode())
        for file in manifest.files():
            if file.exists():
                stat = file.stat()
                stamp.update(ascii((file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return stamp.hexdigest()


def _is_current(cached: Path, stamp: str, manifests: list[Manifest], options: ReadOptions) -> bool:
    """Return whether the cached index can be reused: the manifests, base folders and sampled audio are unchanged.

    Warn if a clip's length has changed.
    """
    try:
        with cached.open("rb") as file:
            footer = index_file.read_footer(file)
    except (OSError, ValueError):
        return False
    if footer["stamp"] != stamp:
        return False

    # Measured lengths are valid only while relative paths lead to the same files, and the audio is unchanged.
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
    """Read the manifests and write their index to `cached`, atomically. The caller must hold the lock."""
    try:
        for leftover in cached.parent.glob(f"*{cached.name}.*"):  # the temporary file of a build that was killed
            leftover.unlink()
        with atomic_write(cached) as temporary, temporary.open("w+b") as file:
            index_file.write_index(file, manifests, stamp, options)
    except OSError as error:
        raise UserError(f"cannot index {manifests[0].path}: {error}. DS_TRAIN_CACHE names the cache folder.") from error
