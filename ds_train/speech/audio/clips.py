"""Where an utterance's audio is, and how to get at its bytes.

Downloads audio, and tries again after a failure that may pass.
"""

import io
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import msgspec
import requests

from ds_train.utils.errors import RunError, one_line
from ds_train.utils.redaction import redacted

# For telling audio among other files. What a manifest names is read whatever its suffix.
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .ape .au .caf .flac .m4a .mka .mp3 .mp4 .oga .ogg .opus .pcm .sph .wav "
    ".wave .webm .wma .wv".split()
)

_IN_KALDI_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_KALDI_HEADER_BYTES = 16

_MAX_BYTES = 2**30
_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 1, 2)
_LONGEST_PAUSE_SECONDS = 30
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_PASSING_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
# A host that is down would cost seconds for each of its files, so after this many it gets one try until it answers.
_FAILURES_OF_A_DEAD_HOST = 3

_failures_in_a_row: Counter[str] = Counter()


class BadUtterance(RunError):
    """One utterance cannot be used. The run goes on without it."""


# An index makes millions of these, and a struct is made several times as fast as a named tuple.
class Clip(msgspec.Struct, frozen=True, array_like=True):
    """An audio file, or a range of bytes that holds one, with a span of it in seconds."""

    path: str  # or a URL, or `file.ark:OFFSET`
    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # counted from 0; None is the mean of all, and a mono file is read whatever this says
    offset: int = 0
    size: int | None = None  # None: the whole file

    @property
    def name(self) -> str:
        """For messages."""
        if self.size is None:
            return self.path
        return f"{self.path}, at byte {self.offset}"


def is_url(path: str) -> bool:
    return "://" in path


def has_audio_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in AUDIO_SUFFIXES  # noqa: PTH122  (several times as fast)


def default_key(path: str) -> str:
    """The file's stem. Nothing of a URL's password or query may get into it."""
    if is_url(path):
        path = redacted(path).partition("?")[0]
    return Path(path).stem


def exists(path: str) -> bool:
    """False too for a name that is too long, or has a NUL in it."""
    return os.path.exists(path) or os.path.exists(file_of(path))  # noqa: PTH110


def file_of(path: str) -> str:
    """Return the path without the offset that an entry of a Kaldi archive has."""
    entry = _IN_KALDI_ARCHIVE.fullmatch(path)
    return entry[1] if entry and not os.path.exists(path) else path  # noqa: PTH110


def open_bytes(clip: Clip) -> BinaryIO:
    """The audio file, as if it stood alone."""
    if clip.path.startswith(("http://", "https://")):
        return _download(clip.path)
    try:
        entry = _IN_KALDI_ARCHIVE.fullmatch(clip.path)
        if entry and not Path(clip.path).exists():
            return _open_kaldi_entry(clip, _require_file(entry[1]), int(entry[2]))
        path = _require_file(clip.path)
        if clip.size is None:
            return path.open("rb")
        return io.BufferedReader(_ByteRange(path.open("rb", buffering=0), clip.offset, clip.size))
    except (OSError, ValueError) as error:
        raise BadUtterance(f"not a readable audio file: {clip.name} ({one_line(error)})") from error


def _require_file(name: str) -> Path:
    path = Path(name)
    if not path.is_file():
        message = f"audio file not found: {name}"
        if not path.is_absolute():
            message += " (looked in the current folder, and beside the manifest and above it)"
        raise BadUtterance(message)
    if path.stat().st_size == 0:
        raise BadUtterance(f"audio file is empty: {name}")
    return path


def _download(url: str) -> BinaryIO:
    try:
        return download(url)
    except (requests.RequestException, ValueError) as error:
        raise BadUtterance(f"cannot download {url} ({one_line(error)})") from error


def _open_kaldi_entry(clip: Clip, archive: Path, offset: int) -> BinaryIO:
    """Kaldi stores a WAV as it is. kaldiio stores other audio after `AUDIO`, the width of a size, and that size."""
    with archive.open("rb") as file:
        file.seek(offset)
        header = file.read(_KALDI_HEADER_BYTES)
    if header.startswith(b"RIFF"):
        size = 8 + int.from_bytes(header[4:8], "little")
    elif header.startswith(b"AUDIO") and len(header) == _KALDI_HEADER_BYTES:
        audio_start = 6 + header[5]
        size = int.from_bytes(header[6:audio_start], "little")
        offset += audio_start
    else:
        kinds = {b"PKL": "a pickle, which is never loaded", b"NPY": "an array", b"\0B": "features"}
        found = next((kind for mark, kind in kinds.items() if header.startswith(mark)), "no entry")
        raise BadUtterance(f"the archive holds no audio at {clip.path}, but {found}")
    return io.BufferedReader(_ByteRange(archive.open("rb", buffering=0), offset, size))


class _ByteRange(io.RawIOBase):
    """A part of a file, as a file. Only what is asked for is read, so a span of a long recording stays cheap."""

    def __init__(self, file: io.FileIO, offset: int, size: int) -> None:
        self._file = file
        self._offset = offset
        self._size = max(0, min(size, os.fstat(file.fileno()).st_size - offset))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, distance: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self._size)[whence]
        self._position = max(0, origin + distance)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        left = max(0, self._size - self._position)
        count = os.preadv(self._file.fileno(), [memoryview(buffer)[:left]], self._offset + self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def download(url: str) -> BinaryIO:
    """Return the file at a URL. Raise `requests.RequestException` or `ValueError` if it cannot be had."""
    host = urlsplit(url).netloc
    pauses = list(_PAUSES_SECONDS) if _failures_in_a_row[host] < _FAILURES_OF_A_DEAD_HOST else []
    while True:
        try:
            content = _get(url)
        except requests.RequestException as error:
            if not _may_pass(error):
                raise
            if not pauses:
                _failures_in_a_row[host] += 1
                raise
            time.sleep(max(pauses.pop(0), _pause_asked_for(error)))
        else:
            _failures_in_a_row[host] = 0
            return content


def _get(url: str) -> BinaryIO:
    """urllib3's own retries do not cover a connection that breaks within the body."""
    content = io.BytesIO()
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        for block in response.iter_content(2**20):
            content.write(block)
            if content.tell() > _MAX_BYTES:
                raise ValueError("the audio is larger than the limit of 1 GB for a URL")
    content.seek(0)
    return content


def _may_pass(error: requests.RequestException) -> bool:
    if error.response is not None:
        return error.response.status_code in _PASSING_STATUSES
    return isinstance(error, _PASSING_ERRORS) and not isinstance(error, requests.exceptions.SSLError)


def _pause_asked_for(error: requests.RequestException) -> float:
    seconds = "" if error.response is None else error.response.headers.get("Retry-After", "")
    return min(float(seconds), _LONGEST_PAUSE_SECONDS) if seconds.isdecimal() else 0
