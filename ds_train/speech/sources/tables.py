"""CSV and TSV files with a header, as spreadsheets, Common Voice and Hugging Face audio folders have them."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from ds_train import unpacking
from ds_train.errors import UserError
from ds_train.speech.clips import has_audio_suffix
from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.columns import AmbiguousColumns, Columns
from ds_train.speech.sources.rows import SPAN_KEYS, mistake
from ds_train.text import head, read_table_lines

_SEPARATORS = "\t,;|"
_LINES_ABOVE_THE_HEADER = 30
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how people keep Excel from dropping leading zeros
_ROUNDED_BY_EXCEL = re.compile(r"\d([.,]\d+)?E\+\d\d")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")


class _Header(NamedTuple):
    line: int  # its last, if a name has a line break
    separator: str
    names: list[str]


class TableSource(Source):
    """Known by its suffix, or else by its header: Excel saves Unicode text as `.txt`."""

    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return False
        if unpacking.plain_suffix(path) in (".csv", ".tsv"):
            return True
        return any(map(self._names_the_columns, _possible_headers(head(path).splitlines(keepends=True))))

    def usual_folders(self, path: Path) -> list[Path]:
        return [path.parent, path.parent / "clips"]  # the second is Common Voice's

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        header = self._find_header(path)
        try:
            columns = Columns(header.names, self.options)
            _require_both_ends(columns)
        except ValueError as error:
            raise mistake(path, header.line, error) from None
        columns.warn_of_names_not_found(path)

        for number, cells in _rows_that_fit(path, header):
            row = columns.row(cells)
            _undo_spreadsheet(row, header.separator, path, number)
            yield number, columns.utterance(row, path, number)

    def _find_header(self, path: Path) -> _Header:
        """Where no line names the columns, the first of the widest is the one to complain about."""
        headers = list(_possible_headers(read_table_lines(path)))
        if not headers:
            raise UserError(f"{path} holds no utterance")
        for header in headers:
            if self._names_the_columns(header):
                return header
        return max(headers, key=lambda header: sum(map(bool, header.names)))

    def _names_the_columns(self, header: _Header) -> bool:
        try:
            Columns(header.names, self.options)
        except ValueError as error:
            return isinstance(error, AmbiguousColumns)
        return True


def _possible_headers(lines: Iterable[str]) -> Iterator[_Header]:
    first_lines = list(islice(lines, _LINES_ABOVE_THE_HEADER))
    for above, separator in product(range(len(first_lines)), _SEPARATORS):
        reader = csv.reader(first_lines[above:], delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            names = [name.strip() for name in next(reader)]
            if any(names):
                yield _Header(above + reader.line_num, separator, names)


def _require_both_ends(columns: Columns) -> None:
    """With one end of a span under a name that is not known, the wrong audio would be read."""
    has_start = not {"start", "offset"}.isdisjoint(columns.keys)
    has_end = "end" in columns.keys or (has_start and "duration" in columns.keys)
    if has_start != has_end:
        missing = "end" if has_start else "start"
        raise ValueError(f"found no column for the {missing} of a span. Name it with dataset_conf.columns.{missing}.")


def _rows_that_fit(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """A separator inside a text moves the rest of its row. Some programs end every row with one, which is harmless."""
    named = max(position for position, name in enumerate(header.names, start=1) if name)
    surplus = None
    for number, cells in _read_cells(path, header):
        if not any(cells) or cells == header.names:  # files that were joined repeat the header
            continue
        if surplus is None:
            surplus = max(0, len(cells) - len(header.names))
        if any(cells[named:]) or len(cells) > len(header.names) + surplus:
            problem = f"{len(cells)} cells under {named} columns"
            raise mistake(path, number, f"{problem}. A text that holds {header.separator!r} needs quotes.")
        if len(cells) < named and cells[-1].startswith('"') and cells[-1].count('"') % 2:
            raise mistake(path, number, "a quote is not closed. With tabs, a cell cannot hold a line break.")
        yield number, cells


def _read_cells(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_table_lines(path), header.line, None)
    if header.separator == "\t":
        return _split_at_tabs(lines, header)
    return _parse_csv(lines, header, path)


def _split_at_tabs(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """A row is a line, so a quote that is never closed swallows nothing."""
    is_common_voice = "client_id" in header.names
    for number, line in enumerate(lines, start=header.line + 1):
        all_are_quoted = line.startswith('"')
        cells = []
        for cell in map(str.strip, line.split("\t")):
            # Common Voice writes a sentence as it is. Its older releases quote one that holds quotes, and double those.
            is_literal = is_common_voice and not all_are_quoted and '""' not in cell
            cells.append(cell if is_literal else _unquoted(cell).strip())
        yield number, cells


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    if quoted is None:
        return cell
    return quoted[1].replace('""', '"')


def _parse_csv(lines: Iterable[str], header: _Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    trimmed = (line.rstrip() + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            if any(_swallows_a_row(cell, header.separator) for cell in cells):
                raise csv.Error("the next rows are inside it")
            yield number, [cell.replace("\n", " ").strip() for cell in cells]
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        advice = 'Put the whole cell in quotes, and write each quote in it as "".'
        raise mistake(path, number, f"a quote is not closed, or a cell is too long ({error}). {advice}") from None


def _swallows_a_row(cell: str, separator: str) -> bool:
    """A text may have several lines, but does not name audio files."""
    if "\n" not in cell:
        return False
    return any(has_audio_suffix(part.strip(' "')) for part in re.split(f"[\n{separator}]", cell))


def _undo_spreadsheet(row: dict[str, Any], separator: str, path: Path, line: int) -> None:
    text = row.get("target", "")
    if _ROUNDED_BY_EXCEL.fullmatch(text):
        raise mistake(path, line, f"a spreadsheet has rounded the text's digits to {text}. Format that column as text.")
    if protected := _EXCEL_TEXT.fullmatch(text):
        row["target"] = protected[1]
    for key in SPAN_KEYS.intersection(row):
        could_be_thousands = separator != ";" and row[key][-4:-3] == ","
        if _DECIMAL_COMMA.fullmatch(row[key]) and not could_be_thousands:
            row[key] = row[key].replace(",", ".")
