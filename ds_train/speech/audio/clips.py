"""`Clip` says where an utterance's audio is, and `open_bytes` opens it: in a file, in an archive, or at a URL."""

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

# These suffixes identify audio and video among other files. A file that a manifest names is read whatever its suffix.
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .ape .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp3 .mp4 .mpeg .mpg .oga "
    ".ogg .opus .pcm .sph .wav .wave .webm .wma .wmv .wv".split()
)

_IN_KALDI_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_KALDI_HEADER_BYTES = 16

_MAX_DOWNLOAD_BYTES = 2**30
_TIMEOUT_SECONDS = 60
_PAUSES_SECONDS = (0.5, 1, 2)
_LONGEST_PAUSE_SECONDS = 30
_TRANSIENT_HTTP_CODES = (408, 425, 429, 500, 502, 503, 504)
_TRANSIENT_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
# A host that is down would cost seconds for each of its files, so retries stop after this many failed files.
_FAILURES_OF_A_DEAD_HOST = 3

_failures_in_a_row: Counter[str] = Counter()


class BadUtterance(RunError):
    """One utterance cannot be used. The run goes on without it."""


# An index creates millions of clips, and a struct is several times faster to create than a named tuple.
class Clip(msgspec.Struct, frozen=True, array_like=True):
    """A span, in seconds, of an audio file. The file may be a range of bytes inside an archive."""

    path: str  # or a URL, or `file.ark:OFFSET`
    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # counted from 0; None mixes all channels; ignored for a mono file
    offset: int = 0  # in bytes
    size: int | None = None  # in bytes; None means the whole file

    @property
    def name(self) -> str:
        """The path for messages, with the byte offset if the audio is inside an archive."""
        if self.size is None:
            return self.path
        return f"{self.path}, at byte {self.offset}"


def is_url(path: str) -> bool:
    """Return whether the path contains "://". Any scheme counts, although only http and https can be opened."""
    return "://" in path


def has_audio_suffix(path: str) -> bool:
    """Return whether the path ends in one of `AUDIO_SUFFIXES`, in upper or lower case."""
    return os.path.splitext(path)[1].lower() in AUDIO_SUFFIXES  # noqa: PTH122  (several times as fast)


def default_key(path: str) -> str:
    """Return the key for an utterance that has none: its file's stem, without a URL's password or query."""
    if is_url(path):
        path = redacted(path).partition("?")[0]
    return Path(path).stem


def exists(path: str) -> bool:
    """Return whether the path, or the Kaldi archive that it points into, exists. An invalid name gives False."""
    return os.path.exists(path) or os.path.exists(file_of(path))  # noqa: PTH110


def file_of(path: str) -> str:
    """Return the path without the `:OFFSET` that an entry of a Kaldi archive has."""
    entry = _IN_KALDI_ARCHIVE.fullmatch(path)
    return entry[1] if entry and not os.path.exists(path) else path  # noqa: PTH110


def open_bytes(clip: Clip) -> BinaryIO:
    """Open the clip's encoded audio as a binary file, whether it is on disk, in an archive or at a URL.

    Raise `BadUtterance` if it cannot be opened.
    """
    if clip.path.startswith(("http://", "https://")):
        return _open_url(clip.path)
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
    """Return the name as a path. Raise `BadUtterance` if the file is missing or empty."""
    path = Path(name)
    if not path.is_file():
        message = f"audio file not found: {name}"
        if not path.is_absolute():
            message += " (looked in the current folder, and beside the manifest and above it)"
        raise BadUtterance(message)
    if path.stat().st_size == 0:
        raise BadUtterance(f"audio file is empty: {name}")
    return path


def _open_kaldi_entry(clip: Clip, archive: Path, offset: int) -> BinaryIO:
    """Open the audio at an offset of a Kaldi archive as a file. Raise `BadUtterance` if no audio is there.

    Kaldi stores a WAV unchanged. kaldiio stores other audio after `AUDIO`, the width of a size field, and that size.
    """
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
    """A read-only file over a byte range of another file.

    It reads only what is asked for, so a span of a long recording is cheap.
    """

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
        """Move to a position that is counted from the range's start, and return that position."""
        origin = (0, self._position, self._size)[whence]
        self._position = max(0, origin + distance)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        """Read into the buffer, stopping at the range's end, and return the number of bytes read."""
        left = max(0, self._size - self._position)
        count = os.preadv(self._file.fileno(), [memoryview(buffer)[:left]], self._offset + self._position)
        self._position += count
        return count

    def close(self) -> None:
        """Close this range and the underlying file."""
        self._file.close()
        super().close()


def _open_url(url: str) -> BinaryIO:
    """Download a URL, and return it as a file in memory. Raise `BadUtterance` if that fails."""
    try:
        return download(url)
    except (requests.RequestException, ValueError) as error:
        raise BadUtterance(f"cannot download {url} ({one_line(error)})") from error


def download(url: str) -> BinaryIO:
    """Download a URL, and return it as a file in memory.

    Transient errors are retried, unless the host keeps failing. Raise `requests.RequestException` if the download
    fails, and `ValueError` if the file is too large.
    """
    host = urlsplit(url).netloc
    pauses = list(_PAUSES_SECONDS) if _failures_in_a_row[host] < _FAILURES_OF_A_DEAD_HOST else []
    while True:
        try:
            content = _download_once(url)
        except requests.RequestException as error:
            if not _is_transient(error):
                raise
            if not pauses:
                _failures_in_a_row[host] += 1
                raise
            time.sleep(max(pauses.pop(0), _retry_after_seconds(error)))
        else:
            _failures_in_a_row[host] = 0
            return content


def _download_once(url: str) -> BinaryIO:
    """Download a URL into memory in one attempt.

    The caller retries, because urllib3's own retries do not cover a connection that breaks within the body.
    """
    content = io.BytesIO()
    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        for block in response.iter_content(2**20):
            content.write(block)
            if content.tell() > _MAX_DOWNLOAD_BYTES:
                raise ValueError("the audio is larger than the limit of 1 GB for a URL")
    content.seek(0)
    return content


def _is_transient(error: requests.RequestException) -> bool:
    """Return whether a retry may succeed, as after a time-out, a lost connection or HTTP 503."""
    if error.response is not None:
        return error.response.status_code in _TRANSIENT_HTTP_CODES
    return isinstance(error, _TRANSIENT_ERRORS) and not isinstance(error, requests.exceptions.SSLError)


def _retry_after_seconds(error: requests.RequestException) -> float:
    """Return the seconds in the response's Retry-After header, at most 30, or 0 if there are none."""
    seconds = "" if error.response is None else error.response.headers.get("Retry-After", "")
    return min(float(seconds), _LONGEST_PAUSE_SECONDS) if seconds.isdecimal() else 0
