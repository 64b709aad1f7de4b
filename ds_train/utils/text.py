"""Reads users' text files as editors, Windows and spreadsheets save them, and makes text safe to print."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from ds_train.utils import unpacking
from ds_train.utils.errors import UserError
from ds_train.utils.redaction import masked

MAX_LINE_CHARACTERS = 1_000_000

_NO_LIMIT = -1
_HEAD_CHARACTERS = 4096
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BYTE_ORDER_MARK = "\ufeff"
# White space, and what else tools leave around a line: a joined file's mark, DOS's end of file, NUL, a no-break space.
_PADDING = f" \t\r\n{_BYTE_ORDER_MARK}\x1a\x00\u00a0"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and the stripped text of each line that is not blank."""
    stripped = map(str.strip, _decoded_lines(path, MAX_LINE_CHARACTERS), repeat(_PADDING))
    return filter(itemgetter(1), enumerate(stripped, start=1))


def read_table_lines(path: Path) -> Iterator[str]:
    """Yield every line of a CSV or TSV file with its white space, which may separate cells."""
    for line in _decoded_lines(path, MAX_LINE_CHARACTERS):
        yield line.lstrip(_BYTE_ORDER_MARK).rstrip("\x1a\x00")


def read_text(path: Path) -> str:
    """Return a file's whole text, without trailing white space. The file may be gzipped, and in UTF-8, -16 or -32."""
    text = "".join(_decoded_lines(path, _NO_LIMIT))
    return text.lstrip(_BYTE_ORDER_MARK).rstrip(_PADDING)


def read_json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects in a file of JSON lines, skipping broken lines. A killed run may leave half a line."""
    with _open(path) as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line.strip(_PADDING))
                if isinstance(record, dict):
                    yield record


def head(path: Path, characters: int = _HEAD_CHARACTERS) -> str:
    """Return a file's first characters without leading white space, to recognise its format. It may be binary."""
    with _open(path) as file:
        return file.read(characters).lstrip(_PADDING)


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `errors` is as for `bytes.decode`."""
    return data.decode(json.detect_encoding(data), errors)


def printable(text: str) -> str:
    """Return the text with secrets masked and control characters escaped, so that it is safe on a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], masked(text))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or plural, as in "1 epoch" and "1,200 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def json_line(value: object) -> str:
    """Return results as one line of JSON, with known secrets masked. Settings must be `redacted` first.

    Text in any script stays readable. Control characters, and characters that UTF-8 cannot hold, are escaped.
    """
    line = json.dumps(masked(value), ensure_ascii=False)
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", line)


def refuse_stream(path: Path) -> None:
    """Raise a UserError if the path is a pipe or a device.

    Reading one may never end, and every rank has to read the same contents.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device. Write its contents to a file, and give that.")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    """Open a text file, unpacking gzip and detecting the Unicode encoding. Failures become a UserError."""
    refuse_stream(path)
    try:
        with unpacking.open_unpacked(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            # Bad bytes of UTF-8 are kept as surrogates, so that the error can name their line.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            yield io.TextIOWrapper(cast(BinaryIO, file), encoding, errors)
    except unpacking.ERRORS_OF_A_DAMAGED_GZIP as error:
        raise unpacking.damaged_gzip(path, error) from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _decoded_lines(path: Path, limit: int) -> Iterator[str]:
    """Yield a file's lines. Raise a UserError for one that reaches `limit` characters or is not valid UTF-8."""
    with _open(path) as file:
        if unpacking.is_gzipped(path):
            _check_unpacked_size(path, is_held_whole=limit == _NO_LIMIT)
        lines = iter(partial(file.readline, limit), "")
        for number, line in enumerate(lines, start=1):
            if len(line) == limit:
                raise UserError(f"{path}, line {number}: longer than the limit of {limit:,} characters")
            if not line.isascii():
                _require_utf8(line, path, number)
            yield line


def _check_unpacked_size(path: Path, *, is_held_whole: bool) -> None:
    """Raise a UserError if a gzipped file is damaged, or too large once unpacked."""
    size = unpacking.unpacked_size(path)
    if is_held_whole and size > unpacking.ALWAYS_UNPACKED_BYTES:
        limit = unpacking.ALWAYS_UNPACKED_BYTES // 2**20
        raise UserError(f"{path} has to be read whole, and unpacks to more than the limit of {limit} MB. Unpack it.")


def _require_utf8(line: str, path: Path, number: int) -> None:
    """Raise a UserError that names the line if it holds bytes that were not valid UTF-8."""
    try:
        line.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{path}, line {number}: the encoding is not UTF-8 (GBK or Windows-1252, perhaps).\n"
            "  Save the file as UTF-8, for example with: iconv -f GBK -t UTF-8"
        ) from None
