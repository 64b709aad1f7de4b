"""Users' text: read as editors, Windows and spreadsheets save it, and written out again safely."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ds_train.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PADDING = " \t\r\n\ufeff\x1a\x00\u00a0"


def read_lines(path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    for number, line in _decoded_lines(path, limit):
        if stripped := line.strip(_PADDING):
            yield number, stripped


def read_text(path: Path) -> str:
    return "".join(line for _, line in _decoded_lines(path, limit=-1)).lstrip("\ufeff").rstrip(_PADDING)


def first_character(path: Path) -> str:
    """The first character that is not blank, which tells JSON from a list of paths."""
    with _open(path) as file:
        return file.read(4096).lstrip(_PADDING)[:1]


def printable(text: str) -> str:
    """Keys and transcripts are users' text: they must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def json_line(value: object) -> str:
    """Every script stays readable. What would steer a terminal, or is not valid UTF-8, gets JSON's own escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", json.dumps(value, ensure_ascii=False))


def _open(path: Path) -> TextIO:
    try:
        with path.open("rb") as file:
            encoding = _encoding(file.read(4))
        return path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8" else "replace")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if len(head) > 1 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8"


def _decoded_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit), ""), start=1):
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
