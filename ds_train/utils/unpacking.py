"""Opens gzipped files, and limits what any compressed file may unpack to."""

import gzip
import zlib
from io import BufferedIOBase
from pathlib import Path

from ds_train.utils.errors import UserError, one_line

ALWAYS_UNPACKED_BYTES = 32 * 2**20
ERRORS_OF_A_DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)

_LARGEST_RATIO = 200  # manifests shrink 5 to 50 times
_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 2**20


def is_gzipped(path: Path) -> bool:
    """Return whether a file starts with gzip's magic bytes, whatever its name is."""
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def open_unpacked(path: Path) -> BufferedIOBase:
    """Open a file for reading bytes, and decompress it on the way if it is gzipped."""
    if is_gzipped(path):
        return gzip.open(path)
    return path.open("rb")


def plain_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def damaged_gzip(path: Path, error: Exception) -> UserError:
    """Return the error for a gzip file that cannot be decompressed."""
    return UserError(f"{path} is a gzip file that is damaged or cut short: {one_line(error)}")


class UnpackingLimit:
    """Counts the bytes that come out of one compressed file, so that a small one cannot fill memory or a disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._limit = max(ALWAYS_UNPACKED_BYTES, _LARGEST_RATIO * path.stat().st_size)
        self.count = 0

    def add(self, size: int) -> None:
        """Count this many more unpacked bytes, and raise a UserError if that passes the limit."""
        self.count += size
        if self.count > self._limit:
            raise UserError(
                f"{self._path} unpacks to more than the limit of {_LARGEST_RATIO} times its size. "
                "If the file is correct, save it without compression."
            )


def unpacked_size(gzipped: Path) -> int:
    """Return a gzipped file's size in bytes once unpacked. Raise a UserError if it is damaged or too large.

    That is quick, so a bad file is refused before it is parsed.
    """
    limit = UnpackingLimit(gzipped)
    try:
        with gzip.open(gzipped) as file:
            while block := file.read(_BLOCK_BYTES):
                limit.add(len(block))
    except ERRORS_OF_A_DAMAGED_GZIP as error:
        raise damaged_gzip(gzipped, error) from error
    return limit.count
