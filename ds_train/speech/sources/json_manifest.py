"""FunASR's manifest: a JSON object on each line, or one JSON array of such objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ds_train.errors import UserError
from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.rows import utterance_from
from ds_train.text import first_character, read_lines, read_text

# Numbers stay as they were written, so that a transcript of 1.50 is not read as 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_SPACE = re.compile(r"\s*")


class JsonSource(Source):
    """Known by its suffix, or else by its first character."""

    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return False
        return path.suffix.lower() in (".jsonl", ".json") or first_character(path) in ("{", "[")

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        if first_character(path) == "[":
            return _read_array(path)
        return _read_lines(path)


def _read_lines(path: Path) -> Iterator[tuple[int, Utterance]]:
    for number, line in read_lines(path):
        try:
            yield number, utterance_from(_DECODER.decode(line), path, number)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {number}: not valid JSON at column {error.colno}: {error.msg}\n"
                "  Each line must hold one whole object."
            ) from None
        except RecursionError:
            raise UserError(f"{path}, line {number}: nested too deeply") from None


def _read_array(path: Path) -> Iterator[tuple[int, Utterance]]:
    text = read_text(path)
    try:
        rows = _DECODER.decode(text)
        for row, number in zip(rows, _line_of_each_element(text), strict=False):
            yield number, utterance_from(row, path, number)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None


def _line_of_each_element(valid_array: str) -> Iterator[int]:
    """The parser gives no positions, so this walks the text a second time."""
    line = 1
    previous_start = 0
    separator = valid_array.index("[")
    while valid_array[separator] != "]":
        start = _skip_space(valid_array, separator + 1)
        line += valid_array.count("\n", previous_start, start)
        yield line
        _, end = _DECODER.raw_decode(valid_array, start)
        separator = _skip_space(valid_array, end)
        previous_start = start


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    assert match is not None  # the pattern matches the empty string
    return match.end()
