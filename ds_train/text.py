"""Users' text: read as editors, Windows and spreadsheets save it, and written out again safely."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ds_train.errors import UserError
from ds_train.redaction import redacted

MAX_LINE_CHARACTERS = 1_000_000

_NO_LIMIT = -1
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BYTE_ORDER_MARK = "\ufeff"
# White space, and what else tools leave around a line: a joined file's mark, DOS's end of file, NUL, a no-break space.
_PADDING = f" \t\r\n{_BYTE_ORDER_MARK}\x1a\x00\u00a0"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    for number, line in _decoded_lines(path, MAX_LINE_CHARACTERS):
        stripped = line.strip(_PADDING)
        if stripped:
            yield number, stripped


def read_text(path: Path) -> str:
    text = "".join(line for _, line in _decoded_lines(path, _NO_LIMIT))
    return text.lstrip(_BYTE_ORDER_MARK).rstrip(_PADDING)


def read_json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """The whole records of a file of JSON lines that a run appends to. One that was killed leaves half a line."""
    with _open(path) as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line.strip(_PADDING))
                if isinstance(record, dict):
                    yield record


def first_character(path: Path) -> str:
    """The first character that is not blank, which tells JSON from a list of paths."""
    with _open(path) as file:
        return file.read(4096).lstrip(_PADDING)[:1]


def printable(text: str) -> str:
    """For the screen and the log: without secrets, and without users' control characters, which steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], redacted(text))


def json_line(value: object) -> str:
    """Without secrets. Every script stays readable, but what would steer a terminal, or is not UTF-8, is escaped."""
    line = json.dumps(redacted(value), ensure_ascii=False)
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", line)


def refuse_stream(path: Path) -> None:
    """Reading a pipe or a device may never end, and every rank has to read the same contents."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or a device. Write its contents to a file, and give that.")


def _open(path: Path) -> TextIO:
    try:
        refuse_stream(path)
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        if encoding.startswith("utf-8"):
            # Bad bytes are kept as surrogates, so that the error can name their line.
            return path.open(encoding=encoding, errors="surrogateescape")
        return path.open(encoding=encoding, errors="replace")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _decoded_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    with _open(path) as file:
        lines = iter(partial(file.readline, limit), "")
        for number, line in enumerate(lines, start=1):
            if len(line) == limit:
                raise UserError(f"{path}, line {number}: longer than the limit of {limit:,} characters")
            if not line.isascii():
                _require_utf8(line, f"{path}, line {number}")
            yield number, line


def _require_utf8(line: str, where: str) -> None:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{where}: the encoding is not UTF-8 (GBK or Windows-1252, perhaps).\n"
            "  Save the file as UTF-8, for example with: iconv -f GBK -t UTF-8"
        ) from None
