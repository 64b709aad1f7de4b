"""Reads a user's list of words: those of `dataset_conf.new_tokens`, or the terms of `evaluate --words`."""

import csv
import json
from pathlib import Path

from ds_train.metrics.normalization import words as scored_words
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import read_lines, read_text

_SETTING = "dataset_conf.new_tokens"
_SEPARATORS = str.maketrans(";\t，、", ",,,,")
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".list")
_IGNORED_LINE_STARTS = ("sep=", "```")  # Excel's separator hint, and a Markdown fence pasted along with the words
_HEADERS = ("word", "words", "token", "tokens", "new_tokens", "term", "terms")
_ROWS_OF_A_TITLE = 3
_MAX_WORDS = 10_000
_MAX_WORDS_IN_A_TERM = 30


def read_words(setting: list[str] | str) -> list[str]:
    """Return the words of `dataset_conf.new_tokens`, without duplicates and in the order given.

    The setting is a list, a string of comma-separated words, or the path of a file.
    """
    if isinstance(setting, list):
        entries = [(_SETTING, word) for word in setting]
    elif "/" in setting or setting.lower().endswith(_FILE_SUFFIXES) or Path(setting).is_file():
        entries = _read_file(Path(setting).expanduser(), _SETTING)
    else:
        entries = [(_SETTING, word) for word in _split_cells(setting, _SETTING)]
    for where, text in entries:
        if len(text.split()) != 1:
            raise UserError(
                f"{where}: {text[:60]!r} is not one word. Add a phrase word by word, and leave out any title."
            )
    return _without_duplicates(entries, _SETTING, f"{_SETTING}={setting}")


def read_terms(path: Path) -> list[str]:
    """Return the words and the phrases in the file of `--words`, without duplicates and in the order given."""
    entries = _read_file(path.expanduser(), "--words")
    terms = _without_duplicates(entries, str(path), str(path))
    for where, text in entries:
        if not 0 < len(scored_words(text)) <= _MAX_WORDS_IN_A_TERM:
            raise UserError(f"{where}: {text[:60]!r} is not a term of 1 to {_MAX_WORDS_IN_A_TERM} words")
    return terms


def _without_duplicates(entries: list[tuple[str, str]], name: str, as_given: str) -> list[str]:
    """Return the entries' texts. Raise a UserError if there are none, or too many."""
    if not entries:
        raise UserError(f"{as_given} holds no word")
    if len(entries) > _MAX_WORDS:
        raise UserError(f"{name} has {len(entries):,} words, and the limit is {_MAX_WORDS:,}")
    return list(dict.fromkeys(text.strip() for _, text in entries))


def _read_file(path: Path, setting: str) -> list[tuple[str, str]]:
    """Return the place and the text of each entry of a file: a JSON array, one on each line, or one line of them."""
    if not path.is_file():
        raise UserError(f"{setting}: file not found: {path}")
    if path.suffix.lower() == ".json":
        return [(str(path), word) for word in _read_json_words(path)]

    lines = [(number, line) for number, line in read_lines(path) if not line.startswith(_IGNORED_LINE_STARTS)]
    rows = [(number, cells) for number, line in lines if (cells := _split_cells(line, setting))]
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = _below_the_header(rows)
    entries = []
    for number, cells in rows:
        where = f"{path}, line {number}"
        if len(cells) > 1 and len(rows) > 1:  # the other columns may be counts or spellings
            advice = "Give one word a line, and nothing beside it. Put a phrase that has a comma in double quotes."
            raise UserError(f"{where} has {len(cells)} columns. {advice}")
        if len(cells) > 1:
            log.info(f"{where} is read as {len(cells):,} entries. Put a phrase that has a comma in double quotes.")
        entries += [(where, cell) for cell in cells]
    return entries


def _below_the_header(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Return a table's rows without its header, if it has one, or the lines of a title above that."""
    for position, (_, cells) in enumerate(rows[: _ROWS_OF_A_TITLE + 1]):
        text = " ".join(cells).strip().lower()
        if text in _HEADERS:
            if position:
                log.info(f"the lines above the header {text!r} are taken for a title, and left out")
            return rows[position + 1 :]
        if len(text.split()) == 1:  # no title, so a later `word` is one of the words
            break
    return rows


def _read_json_words(path: Path) -> list[str]:
    """Read a JSON array of strings. Raise a UserError if the file holds anything else."""
    try:
        words = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise UserError(f"{path} must hold a JSON array of words")
    return words


def _split_cells(line: str, setting: str) -> list[str]:
    """Split a line at commas, semicolons and tabs, and return the cells that are not blank."""
    try:
        cells = next(csv.reader([line.translate(_SEPARATORS)], skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{setting}: {error}") from error
    return [cell for cell in cells if cell.strip()]
