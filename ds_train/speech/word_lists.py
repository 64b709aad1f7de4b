"""Reads `dataset_conf.new_tokens`: words in the recipe, or a file of them."""

import csv
import json
from pathlib import Path

from ds_train.utils.errors import UserError
from ds_train.utils.text import read_lines, read_text

_SETTING = "dataset_conf.new_tokens"
_SEPARATORS = str.maketrans(";\t，、", ",,,,")
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".list")
_IGNORED_LINE_STARTS = ("sep=", "```")  # Excel's separator hint, and a Markdown fence pasted along with the words
_HEADERS = ("word", "words", "token", "tokens", "new_tokens")
_MAX_WORDS = 10_000


def read_words(setting: list[str] | str) -> list[str]:
    """Return the words of `dataset_conf.new_tokens`, without duplicates and in the order given.

    The setting is a list, a string of comma-separated words, or the path of a file.
    """
    if isinstance(setting, list):
        words = [_require_one_word(word, _SETTING) for word in setting]
    elif "/" in setting or setting.lower().endswith(_FILE_SUFFIXES) or Path(setting).is_file():
        words = _read_word_file(Path(setting).expanduser())
    else:
        words = [_require_one_word(word, _SETTING) for word in _split_cells(setting)]
    if not words:
        raise UserError(f"{_SETTING}={setting} holds no word")
    if len(words) > _MAX_WORDS:
        raise UserError(f"{_SETTING} has {len(words):,} words, and the limit is {_MAX_WORDS:,}")
    return list(dict.fromkeys(words))


def _read_word_file(path: Path) -> list[str]:
    """Read the words of a file: a JSON array, one word on each line, or one line of words."""
    if not path.is_file():
        raise UserError(f"{_SETTING}: file not found: {path}")
    if path.suffix.lower() == ".json":
        return [_require_one_word(word, str(path)) for word in _read_json_words(path)]

    lines = [(number, line) for number, line in read_lines(path) if not line.startswith(_IGNORED_LINE_STARTS)]
    rows = [(number, cells) for number, line in lines if (cells := _split_cells(line))]
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if is_table and rows and " ".join(rows[0][1]).lower() in _HEADERS:
        del rows[0]
    words = []
    for number, cells in rows:
        where = f"{path}, line {number}"
        if len(cells) > 1 and len(rows) > 1:  # the other columns may be counts or spellings
            raise UserError(f"{where} has {len(cells)} columns. Give one word a line, and nothing beside it.")
        words += [_require_one_word(cell, where) for cell in cells]
    return words


def _read_json_words(path: Path) -> list[str]:
    """Read a JSON array of strings. Raise a UserError if the file holds anything else."""
    try:
        words = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise UserError(f"{path} must hold a JSON array of words")
    return words


def _split_cells(line: str) -> list[str]:
    """Split a line at commas, semicolons and tabs, and return the cells that are not blank."""
    try:
        cells = next(csv.reader([line.translate(_SEPARATORS)], skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{_SETTING}: {error}") from error
    return [cell for cell in cells if cell.strip()]


def _require_one_word(text: str, where: str) -> str:
    """Return the text stripped. Raise a UserError that names `where` if it is not exactly one word."""
    if len(text.split()) != 1:
        raise UserError(f"{where}: {text[:60]!r} is not one word. Add a phrase word by word, and leave out any title.")
    return text.strip()
