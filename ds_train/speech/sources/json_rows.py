"""Reads the rows of any JSON format: an object on each line, or one array of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ds_train import unpacking
from ds_train.errors import UserError
from ds_train.text import MAX_LINE_CHARACTERS, head, read_lines, read_text

_SPACE = re.compile(r"\s*")
_USUAL_ROW_CHARACTERS = 8192


def is_json(path: Path) -> bool:
    """By its suffix, or else by its first character."""
    if path.is_dir():
        return False
    return unpacking.plain_suffix(path) in (".jsonl", ".json") or head(path).startswith(("{", "["))


def first_row(path: Path) -> dict[str, Any]:
    """To tell the JSON formats apart. Empty if there is none; reading the file then says why."""
    if not is_json(path):
        return {}
    for characters in (_USUAL_ROW_CHARACTERS, MAX_LINE_CHARACTERS):
        try:
            row, _ = json.JSONDecoder().raw_decode(head(path, characters).removeprefix("[").lstrip())
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            return row
    return {}


def read_rows(path: Path, fraction: type[str] | type[float] = str) -> Iterator[tuple[int, Any]]:
    """With their lines. Fractions stay as they were written, so that a transcript of 1.50 is not read as 1.5."""
    decoder = json.JSONDecoder(parse_float=fraction)
    if head(path).startswith("["):
        return _read_array(path, decoder)
    return _read_lines(path, decoder, msgspec.json.Decoder(float_hook=fraction))


def _read_lines(path: Path, decoder: json.JSONDecoder, quick: msgspec.json.Decoder) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path):
        try:
            row = quick.decode(line)
        except (msgspec.DecodeError, RecursionError):
            # Python's own writer gives NaN and half surrogate pairs, which only its own reader takes.
            row = _decode_line(decoder, line, f"{path}, line {number}")
        yield number, row


def _decode_line(decoder: json.JSONDecoder, line: str, where: str) -> Any:
    try:
        return decoder.decode(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}: not valid JSON at column {error.colno}: {error.msg}\n  Each line must hold one whole object."
        ) from None
    except ValueError:
        raise UserError(f"{where}: a number is too long") from None
    except RecursionError:
        raise UserError(f"{where}: nested too deeply") from None


def _read_array(path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    try:
        yield from _elements(read_text(path), decoder)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except ValueError:
        raise UserError(f"{path}: a number is too long") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None


def _elements(array: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """One at a time, since the parser gives no positions, and all together would fill memory."""
    line = 1
    counted_to = 0
    position = _skip_space(array, array.index("[") + 1)
    while not array.startswith("]", position):
        line += array.count("\n", counted_to, position)
        counted_to = position
        element, position = decoder.raw_decode(array, position)
        yield line, element
        position = _skip_space(array, position)
        if array.startswith(",", position):
            position = _skip_space(array, position + 1)
        elif not array.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' delimiter", array, position)
    if position + 1 < len(array):
        raise json.JSONDecodeError("Extra data", array, position + 1)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    assert match is not None  # the pattern matches the empty string
    return match.end()
