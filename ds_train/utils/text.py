"""Users' text: read as editors, Windows and spreadsheets save it, and written out again safely."""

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
    """Each line that is not blank, stripped, with its number."""
    stripped = map(str.strip, _decoded_lines(path, MAX_LINE_CHARACTERS), repeat(_PADDING))
    return filter(itemgetter(1), enumerate(stripped, start=1))


def read_table_lines(path: Path) -> Iterator[str]:
    """Every line, with its white space, which may separate cells."""
    for line in _decoded_lines(path, MAX_LINE_CHARACTERS):
        yield line.lstrip(_BYTE_ORDER_MARK).rstrip("\x1a\x00")


def read_text(path: Path) -> str:
    text = "".join(_decoded_lines(path, _NO_LIMIT))
    return text.lstrip(_BYTE_ORDER_MARK).rstrip(_PADDING)


def read_json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """The whole records of a file of JSON lines that a run appends to. One that was killed leaves half a line."""
    with _open(path) as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line.strip(_PADDING))
                if isinstance(record, dict):
                    yield record


def head(path: Path, characters: int = _HEAD_CHARACTERS) -> str:
    """How a file starts, without what is blank, to tell its format by. It need not be text."""
    with _open(path) as file:
        return file.read(characters).lstrip(_PADDING)


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `errors` is as for `bytes.decode`."""
    return data.decode(json.detect_encoding(data), errors)


def printable(text: str) -> str:
    """For the screen and the log: without secrets, and without users' control characters, which steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], masked(text))


def counted(count: int, noun: str) -> str:
    """As in "1 epoch" and "1,200 steps"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def json_line(value: object) -> str:
    """Return results as one line of JSON, with known secrets masked. Settings must be `redacted` first.

    Every script stays readable, but what would steer a terminal, or is not UTF-8, is escaped.
    """
    line = json.dumps(masked(value), ensure_ascii=False)
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", line)


def refuse_stream(path: Path) -> None:
    """Reading a pipe or a device may never end, and every rank has to read the same contents."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device. Write its contents to a file, and give that.")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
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
    size = unpacking.unpacked_size(path)
    if is_held_whole and size > unpacking.ALWAYS_UNPACKED_BYTES:
        limit = unpacking.ALWAYS_UNPACKED_BYTES // 2**20
        raise UserError(f"{path} has to be read whole, and unpacks to more than the limit of {limit} MB. Unpack it.")


def _require_utf8(line: str, path: Path, number: int) -> None:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{path}, line {number}: the encoding is not UTF-8 (GBK or Windows-1252, perhaps).\n"
            "  Save the file as UTF-8, for example with: iconv -f GBK -t UTF-8"
        ) from None
