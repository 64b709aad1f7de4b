"""Reads Hugging Face's parquet files, whose audio is `bytes` and a `path`, or an `array` and a `sampling_rate`.

A parquet row cannot be read without its whole row group. So embedded audio is copied once to the user's cache folder,
where each clip can be read alone.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec import structs

from ds_train.speech.audio.clips import Clip
from ds_train.speech.corpus.formats.parquet_file import ParquetTable
from ds_train.speech.corpus.notes import Notes, plain_name
from ds_train.speech.corpus.rows.clip_columns import MAX_NESTING_DEPTH, prefix_of, time_and_channel_keys
from ds_train.speech.corpus.rows.columns import Columns, audio_column_names, with_audio_column
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.errors import UserError
from ds_train.utils.files import atomic_write
from ds_train.utils.log import log
from ds_train.utils.text import MAX_LINE_CHARACTERS, head
from ds_train.utils.user_cache import cache_folder, remove_unused

_SIZE_BYTES = 8
_SPARE_BYTES = 2**26
_HOW_TO_MOVE = "Set DS_TRAIN_CACHE to a folder on a larger disk."


class ParquetSource(Source):
    """Reads parquet files. The clips of embedded audio point into the `AudioCopy` that `prepare` makes."""

    version = 2

    def recognises(self, path: Path) -> bool:
        """Return whether a file is parquet, by its suffix or its first bytes."""
        return path.is_file() and (path.suffix.lower() == ".parquet" or head(path).startswith("PAR1\x15"))

    def usual_folders(self, path: Path) -> list[Path]:
        """Return the parquet file's own folder, where its relative audio paths start."""
        return [path.parent]

    def defines_folder(self, path: Path) -> bool:
        """Return True: relative paths start beside the file, so a match elsewhere is not ambiguous."""
        return True

    def prepare(self, paths: list[Path]) -> None:
        """Copy the embedded audio of these files to the cache folder, unless it is already there."""
        copies = []
        for path in paths:
            with ParquetTable(path) as table:
                _, audio = self._find_columns(table, Notes())
                if table.holds_audio(audio):
                    copies.append(AudioCopy(path, audio, table.unpacked_bytes(audio)))
        _write_missing_copies(copies)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterance of each row, with the row's number counted from 1."""
        with ParquetTable(path) as table:
            columns, audio = self._find_columns(table, self.notes)
            copied: Iterator[Any] = repeat(None)
            if table.holds_audio(audio):
                copied = AudioCopy(path, audio, table.unpacked_bytes(audio)).clips()

            rows = table.rows_without_audio(list(self._nested_columns(table).values()))
            for number, (cells, clip) in enumerate(zip(rows, copied, strict=False), start=1):
                row = columns.row(cells)
                if len(str(row.get("target"))) > MAX_LINE_CHARACTERS:
                    raise error_at(path, number, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
                if clip is None:
                    yield number, columns.utterance(row, path, number)
                    continue
                row["source"] = row.get("source") or f"{path.stem}-{number}.audio"
                utterance = columns.utterance(row, path, number, is_cut=True)
                yield number, structs.replace(utterance, clip=structs.replace(clip, channel=utterance.clip.channel))

    def _nested_columns(self, table: ParquetTable) -> dict[str, tuple[str, ...]]:
        """Return the struct fields that may hold times or a channel, as a map from column name to field path."""
        audio_names = audio_column_names(self.options)
        return {
            prefix_of(name, audio_names) + ".".join([*inner, field]): (name, *inner, field)
            for (name, *inner), fields in table.struct_fields(MAX_NESTING_DEPTH).items()
            for field in time_and_channel_keys(fields)
        }

    def _find_columns(self, table: ParquetTable, notes: Notes) -> tuple[Columns, str]:
        """Return the table's `Columns`, and the name of its audio column.

        Unless `dataset_conf.columns` names that column, the only column with embedded audio is preferred to file names.
        """
        options = self.options
        is_named = plain_name(options.columns.get("source") or "?") in map(plain_name, table.names)
        embedded = [name for name in table.names if table.holds_audio(name)]
        if len(embedded) == 1 and not is_named:
            options = replace(options, columns={**options.columns, "source": embedded[0]})
        elif "source" in table.names and not embedded:
            options = with_audio_column(
                options, dict(zip(table.names, next(table.rows_without_audio(), []), strict=False))
            )
        try:
            columns = Columns([*table.names, *self._nested_columns(table)], options, notes)
        except ValueError as error:
            raise error_at(table.path, 0, error) from None
        return columns, table.names[columns.keys.index("source")]


class AudioCopy:
    """A cached copy of the audio column of one parquet file.

    It holds each row's size and bytes, and ends with the total size of those.
    """

    def __init__(self, parquet: Path, column: str, expected_bytes: int) -> None:
        self.expected_bytes = expected_bytes
        self._parquet = parquet
        self._column = column
        stat = parquet.stat()
        self._prefix = _digest(parquet.resolve(), column)
        self._path = cache_folder().resolve() / f"{self._prefix}-{_digest(stat.st_size, stat.st_ctime_ns)}.audio"

    def is_complete(self) -> bool:
        """Return whether the cached copy of the audio exists and was written to its end."""
        if not self._path.is_file():
            return False
        size = self._path.stat().st_size - _SIZE_BYTES
        with self._path.open("rb") as file:
            file.seek(max(0, size))
            return file.read() == _as_bytes(max(0, size))

    def mark_as_used(self) -> None:
        """Update the copy's modification time, so that it is not deleted from the cache as unused."""
        self._path.touch()

    def remove_stale(self) -> None:
        """Delete every cached copy of this parquet file's audio, including partly written ones."""
        for older in self._path.parent.glob(f"*{self._prefix}-*"):
            older.unlink()

    def write(self) -> None:
        """Copy the parquet file's audio to the cache, atomically.

        Raise a UserError if that fails, as on a full disk.
        """
        try:
            with (
                ParquetTable(self._parquet) as table,
                atomic_write(self._path) as temporary,
                temporary.open("wb") as file,
            ):
                for audio in table.audio_bytes(self._column):
                    file.write(_as_bytes(len(audio or b"")))
                    file.write(audio or b"")
                file.write(_as_bytes(file.tell()))
        except OSError as error:
            raise UserError(f"cannot copy the audio of {self._parquet}: {error}. {_HOW_TO_MOVE}") from error

    def clips(self) -> Iterator[Clip | None]:
        """Yield a clip inside the copy for each row, or None for a row without embedded audio."""
        end = self._path.stat().st_size - _SIZE_BYTES
        with self._path.open("rb") as file:
            while file.tell() < end:
                size = int.from_bytes(file.read(_SIZE_BYTES), "little")
                yield Clip(str(self._path), offset=file.tell(), size=size) if size else None
                file.seek(size, os.SEEK_CUR)


def _write_missing_copies(copies: list[AudioCopy]) -> None:
    """Copy parquet audio to the cache where its copy is missing or incomplete, and delete stale copies.

    Raise a UserError if the disk has no room. Of the processes that share a cache folder, one writes and the others
    wait.
    """
    folder = cache_folder()
    with FileLock(folder / "audio.lock"):
        missing = []
        for copy in copies:
            if copy.is_complete():
                copy.mark_as_used()
            else:
                copy.remove_stale()
                missing.append(copy)
        if not missing:
            return

        remove_unused("*.audio")
        needed = sum(copy.expected_bytes for copy in missing)
        free = shutil.disk_usage(folder).free
        if needed + _SPARE_BYTES > free:
            raise UserError(
                f"the audio of parquet files is copied once to {folder}. That needs {needed / 1e9:.2f} GB, "
                f"and {free / 1e9:.2f} GB are free. {_HOW_TO_MOVE}"
            )
        log.info(f"copying {needed / 1e9:.2f} GB of audio from parquet to {folder}, once")
        for copy in missing:
            copy.write()


def _digest(*parts: object) -> str:
    """Return a short hexadecimal hash of the values, for a file name."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _as_bytes(size: int) -> bytes:
    """Encode a size as 8 little-endian bytes."""
    return size.to_bytes(_SIZE_BYTES, "little")
