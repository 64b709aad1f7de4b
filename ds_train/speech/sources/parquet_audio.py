"""Copies of parquet files' audio in the user's cache folder, from which one clip can be read alone."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ds_train.errors import UserError
from ds_train.log import log
from ds_train.speech.clips import Clip
from ds_train.speech.sources.parquet_file import ParquetTable
from ds_train.user_cache import cache_folder, remove_unused

_SIZE_BYTES = 8
_SPARE_BYTES = 2**26
_HOW_TO_MOVE = "Set DS_TRAIN_CACHE to a folder on a larger disk."


class AudioCopy:
    """One column of one file. The copy holds each row's size and bytes, and then the size of all that."""

    def __init__(self, parquet: Path, column: str, expected_bytes: int) -> None:
        self.expected_bytes = expected_bytes
        self._parquet = parquet
        self._column = column
        stat = parquet.stat()
        self._prefix = _digest(parquet.resolve(), column)
        self._path = cache_folder().resolve() / f"{self._prefix}-{_digest(stat.st_size, stat.st_ctime_ns)}.audio"

    def is_whole(self) -> bool:
        if not self._path.is_file():
            return False
        size = self._path.stat().st_size - _SIZE_BYTES
        with self._path.open("rb") as file:
            file.seek(max(0, size))
            return file.read() == _as_bytes(max(0, size))

    def mark_as_used(self) -> None:
        self._path.touch()

    def remove_older(self) -> None:
        for older in self._path.parent.glob(f"{self._prefix}-*"):
            older.unlink()

    def write(self) -> None:
        temporary = self._path.with_suffix(".tmp")
        try:
            with ParquetTable(self._parquet) as table, temporary.open("wb") as file:
                for audio in table.audio_bytes(self._column):
                    file.write(_as_bytes(len(audio or b"")))
                    file.write(audio or b"")
                file.write(_as_bytes(file.tell()))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._path)
        except OSError as error:
            raise UserError(f"cannot copy the audio of {self._parquet}: {error}. {_HOW_TO_MOVE}") from error
        finally:
            temporary.unlink(missing_ok=True)

    def clips(self) -> Iterator[Clip | None]:
        """For each row. None where it holds no bytes."""
        end = self._path.stat().st_size - _SIZE_BYTES
        with self._path.open("rb") as file:
            while file.tell() < end:
                size = int.from_bytes(file.read(_SIZE_BYTES), "little")
                yield Clip(str(self._path), offset=file.tell(), size=size) if size else None
                file.seek(size, os.SEEK_CUR)


def make_missing(copies: list[AudioCopy]) -> None:
    """Of the processes that share a cache folder, one writes, and the others wait."""
    folder = cache_folder()
    with FileLock(folder / "audio.lock"):
        missing = []
        for copy in copies:
            if copy.is_whole():
                copy.mark_as_used()
            else:
                copy.remove_older()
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
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _as_bytes(size: int) -> bytes:
    return size.to_bytes(_SIZE_BYTES, "little")
