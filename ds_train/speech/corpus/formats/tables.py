"""Reads CSV and TSV files, as in spreadsheets, Common Voice and Hugging Face audio folders.

A table without a header is read if `dataset_conf.columns` gives its columns' numbers.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.speech.corpus.notes import Notes, plain_name
from ds_train.speech.corpus.rows.columns import AmbiguousColumns, Columns, audio_column_names, with_audio_column
from ds_train.speech.corpus.rows.times import is_number_or_time
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils import unpacking
from ds_train.utils.errors import UserError
from ds_train.utils.text import head, read_table_lines

_SEPARATORS = "\t,;|"
LINES_ABOVE_THE_HEADER = 30
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how people keep Excel from dropping leading zeros
_ROUNDED_BY_EXCEL = re.compile(r"\d([.,]\d+)?E\+\d\d")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")


class _Header(NamedTuple):
    line: int  # the header's last line, if a name has a line break
    separator: str
    names: list[str]
    is_written: bool = True  # if not, the names are the columns' numbers, and `line` is the one before the first row


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str = ""  # the row's last line as written; empty for TSV, where a text cannot hold the separator


class TableSource(Source):
    """Reads CSV and TSV files."""

    def recognises(self, path: Path) -> bool:
        """Return whether a file is a table, by its suffix or else by its header. Excel saves some as `.txt`."""
        if path.is_dir():
            return False
        if unpacking.plain_suffix(path) in (".csv", ".tsv"):
            return True
        return self.has_header(path) or bool(self._numbered_header(head(path).splitlines()))

    def has_header(self, path: Path) -> bool:
        """Return whether one of a file's first lines names the audio and the text columns."""
        return any(map(self._has_required_columns, _possible_headers(head(path).splitlines(keepends=True))))

    def usual_folders(self, path: Path) -> list[Path]:
        """Return where relative audio paths start: the table's folder, and Common Voice's `clips` in it."""
        return [path.parent, path.parent / "clips"]

    def defines_folder(self, path: Path) -> bool:
        """Return whether this is an audio folder's metadata or a Common Voice table, whose paths start beside it."""
        return path.name.startswith("metadata.") or "client_id" in head(path).partition("\n")[0]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterance of each row under the header, with its line number.

        Raise a UserError for a malformed row.
        """
        header = self._find_header(path)
        first_cells = next((row.cells for row in _read_cells(path, header) if any(row.cells)), [])
        options = with_audio_column(self.options, dict(zip(header.names, first_cells, strict=False)))
        try:
            columns = Columns(header.names, options, self.notes, needs_both_ends=True)
        except ValueError as error:
            raise error_at(path, header.line, error) from None
        if header.is_written:
            _refuse_rows_above(path, header)

        text_position = columns.keys.index("target") if "target" in columns.keys else len(columns.keys)
        rows = self._rows_of_data(path, header, columns.keys.index("source"))
        rows = _check_cell_counts(rows, path, header, text_position)
        for number, cells, _ in _check_text_overflow(rows, path, header, text_position):
            row = columns.row(cells)
            _undo_spreadsheet(row, columns.time_keys, header.separator, path, number)
            yield number, columns.utterance(row, path, number)

    def _rows_of_data(self, path: Path, header: _Header, source_position: int) -> Iterator[_Row]:
        """Yield the rows under the header, without empty rows and repeats of the header, as in joined files.

        Raise a UserError for a second header with other columns.
        """
        audio_names = audio_column_names(self.options)
        for row in _read_cells(path, header):
            if not any(row.cells):
                continue
            has_path = source_position < len(row.cells) and "." in row.cells[source_position]
            may_be_header = not has_path and any(plain_name(cell) in audio_names for cell in row.cells)
            if not (may_be_header and self._has_required_columns(header._replace(names=row.cells))):
                yield row
            elif _plain_names(row.cells) != _plain_names(header.names):
                raise error_at(
                    path,
                    row.line,
                    f"a second header has other columns than line {header.line}, or another order: "
                    f"{', '.join(row.cells)[:200]}\n  Keep the files apart, and give them as a list or a glob.",
                )

    def _find_header(self, path: Path) -> _Header:
        """Return the table's header: the first line that names the audio and text columns.

        If there is none, return the columns' numbers if the user gave those. Otherwise return the first of the widest
        lines, for the error message to quote.
        """
        headers = list(_possible_headers(read_table_lines(path)))
        if not headers:
            raise UserError(f"{path} holds no utterance")
        for header in headers:
            if self._has_required_columns(header):
                return header
        widest = max(headers, key=lambda header: sum(map(bool, header.names)))
        return self._numbered_header(list(islice(read_table_lines(path), LINES_ABOVE_THE_HEADER))) or widest

    def _numbered_header(self, lines: list[str]) -> _Header | None:
        """Return a header of column numbers, above the first line with audio in the column that the user gave, or None.

        Columns count from 1, unless only counting from 0 finds the audio.
        """
        source = self.options.columns.get("source") or ""
        if not source.isdecimal():
            return None
        for first, (above, line), separator in product((1, 0), enumerate(lines), "\t|;,"):
            header = _Header(above, separator, [], is_written=False)
            with suppress(UserError):
                cells = next(_split_lines([line], header, Path())).cells
                names = [str(number) for number in range(first, first + len(cells))]
                if source in names and has_audio_suffix(cells[names.index(source)]):
                    return header._replace(names=names)
        return None

    def _has_required_columns(self, header: _Header) -> bool:
        """Return whether a possible header has the audio and text columns, even if they are ambiguous."""
        try:
            Columns(header.names, self.options, Notes())
        except ValueError as error:
            return isinstance(error, AmbiguousColumns)
        return True


def _possible_headers(lines: Iterable[str]) -> Iterator[_Header]:
    """Yield each of the first lines as a possible header, split once by each separator."""
    first_lines = list(islice(lines, LINES_ABOVE_THE_HEADER))
    for above, separator in product(range(len(first_lines)), _SEPARATORS):
        reader = csv.reader(first_lines[above:], delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            names = [name.strip() for name in next(reader)]
            if any(names):
                yield _Header(above + reader.line_num, separator, names)


def _plain_names(cells: list[str]) -> str:
    """Join the normalized names of the cells into one string, for comparing headers."""
    return "\t".join(map(plain_name, cells)).rstrip()


def _refuse_rows_above(path: Path, header: _Header) -> None:
    """Raise a UserError if a row of data is above the header, where it would be lost. A title there is allowed."""
    for number, line in enumerate(islice(read_table_lines(path), header.line - 1), start=1):
        cells = [cell for cell in (part.strip(' "\r\n') for part in line.split(header.separator)) if cell]
        position = next((position for position, cell in enumerate(cells) if has_audio_suffix(cell)), None)
        if position is not None and len(cells) >= max(2, sum(map(bool, header.names))):
            raise error_at(
                path, number, f"this row stands above the header on line {header.line}. Put the header first."
            )


def _check_cell_counts(rows: Iterable[_Row], path: Path, header: _Header, text_position: int) -> Iterator[_Row]:
    """Yield the rows, and raise a UserError for one with too many cells or an unclosed quote.

    An unquoted separator inside a text shifts the cells after it. Some programs end every row with a separator, which
    is harmless. But a single such row is refused, because it looks the same as a shifted row with an empty last cell.
    """
    named = max(position for position, name in enumerate(header.names, start=1) if name)
    has_columns_after_text = text_position < named - 1

    def too_many_cells(row: _Row) -> UserError:
        """Return the error for a row with more cells than the header."""
        problem = f"{len(row.cells)} cells under {named} columns"
        return error_at(path, row.line, f"{problem}. A text that holds {header.separator!r} needs quotes.")

    first = None
    is_in_doubt = False
    for row in rows:
        cells = row.cells
        if first is None:
            first = row
            is_in_doubt = has_columns_after_text and len(cells) > len(header.names)
        elif has_columns_after_text and len(cells) < len(first.cells) > len(header.names):
            raise too_many_cells(first)
        else:
            is_in_doubt = False
        if any(cells[named:]) or len(cells) > max(len(header.names), len(first.cells)):
            raise too_many_cells(row)
        if (
            len(cells) > len(header.names)
            and has_columns_after_text
            and _has_uneven_spacing(row.text, header.separator)
        ):
            raise too_many_cells(row)
        if len(cells) < named and cells[-1].startswith('"') and cells[-1].count('"') % 2:
            raise error_at(path, row.line, "a quote is not closed. With tabs, a cell cannot hold a line break.")
        yield row
    if first and is_in_doubt:
        raise too_many_cells(first)


def _check_text_overflow(rows: Iterable[_Row], path: Path, header: _Header, text_position: int) -> Iterator[_Row]:
    """Yield the rows, and raise a UserError if an unquoted text seems to continue into the next column.

    This catches rows that are too short to have extra cells. The sign is a space at the start of the next cell. That
    space is accepted if the header has it too, or if all rows have a number there.
    """
    header_line = next(islice(read_table_lines(path), header.line - 1, None)) if header.is_written else ""
    may_overflow = header.separator in ",;" and text_position < len(header.names) - 1
    if not may_overflow or _text_overflows(_Row(0, header.names, header_line), header.separator, text_position):
        yield from rows
        return

    suspect = None
    is_style = True
    for row in rows:
        if _text_overflows(row, header.separator, text_position):
            suspect = suspect or row
            is_style = is_style and is_number_or_time(row.cells[text_position + 1])
        elif f"{header.separator} " not in row.text:
            is_style = False
        if suspect and not is_style:
            raise error_at(
                path,
                suspect.line,
                f"the text seems to run on into the column {header.names[text_position + 1]}, which holds "
                f"{suspect.cells[text_position + 1][:80]!r} after a space. A text that holds {header.separator!r} "
                "needs quotes. If the cells are right, remove that space.",
            )
        yield row


def _text_overflows(row: _Row, separator: str, text_position: int) -> bool:
    """Return whether an unquoted text seems to continue into the next cells.

    The sign is that the cells right after the text start with a space, and the row's other cells do not.
    """
    if f"{separator} " not in row.text or len(row.cells) <= text_position + 1:
        return False
    # Splitting gives the cells with their spaces, once each quoted cell is a lone quote.
    written = re.sub(f"(^|{separator})( *){_QUOTED.pattern}", r'\1\2"', row.text).split(separator)
    if len(written) != len(row.cells) or written[text_position] == '"' or not row.cells[text_position]:
        return False
    filled = [position for position in range(1, len(written)) if written[position].strip()]
    spaced = [position for position in filled if written[position].startswith(" ")]
    follow_the_text = spaced == list(range(text_position + 1, text_position + 1 + len(spaced)))
    return follow_the_text and 0 < len(spaced) < len(filled)


def _has_uneven_spacing(line: str, separator: str) -> bool:
    """Return whether a space follows some separators outside quotes but not others, as in `a.wav,hello, world,`."""
    cells = [cell for cell in _QUOTED.sub("quoted", line).split(separator)[1:] if cell.strip()]
    return len({cell.startswith(" ") for cell in cells}) > 1


def _read_cells(path: Path, header: _Header) -> Iterator[_Row]:
    """Yield each row under the header, split into cells."""
    return _split_lines(islice(read_table_lines(path), header.line, None), header, path)


def _split_lines(lines: Iterable[str], header: _Header, path: Path) -> Iterator[_Row]:
    """Yield the rows in these lines. With tabs, or with `|` and no header, a line is a row whatever its quotes."""
    if header.separator == "\t" or (header.separator == "|" and not header.is_written):
        return _split_each_line(lines, header)
    return _parse_csv(lines, header, path)


def _split_each_line(lines: Iterable[str], header: _Header) -> Iterator[_Row]:
    """Yield each line as a row of cells. An unclosed quote cannot extend into the next line."""
    is_common_voice = "client_id" in header.names
    for number, line in enumerate(lines, start=header.line + 1):
        all_are_quoted = line.startswith('"')
        cells = []
        for cell in map(str.strip, line.split(header.separator)):
            # Common Voice writes a sentence as it is. Its older releases quote one that holds quotes, and double those.
            is_literal = is_common_voice and not all_are_quoted and '""' not in cell
            cells.append(cell if is_literal else _unquoted(cell).strip())
        yield _Row(number, cells)


def _unquoted(cell: str) -> str:
    """Return a quoted cell without its outer quotes, and with `""` as `"`. Any other cell is unchanged."""
    quoted = _QUOTED.fullmatch(cell)
    if quoted is None:
        return cell
    return quoted[1].replace('""', '"')


def _parse_csv(lines: Iterable[str], header: _Header, path: Path) -> Iterator[_Row]:
    """Yield the lines as CSV rows. Raise a UserError for an unclosed quote or a cell that is too long."""
    last_line = ""

    def trimmed() -> Iterator[str]:
        """Yield the lines without trailing spaces, and keep the latest in `last_line`."""
        nonlocal last_line
        for line in lines:
            last_line = line.rstrip()
            yield last_line + "\n"

    reader = csv.reader(trimmed(), delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            if any(_contains_other_rows(cell, header.separator) for cell in cells):
                raise csv.Error("the next rows are inside it")
            yield _Row(number, [cell.replace("\n", " ").strip() for cell in cells], last_line)
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        advice = 'Put the whole cell in quotes, and write each quote in it as "".'
        raise error_at(path, number, f"a quote is not closed, or a cell is too long ({error}). {advice}") from None


def _contains_other_rows(cell: str, separator: str) -> bool:
    """Return whether a cell has several lines and names an audio file, which shows that a quote is not closed."""
    if "\n" not in cell:
        return False
    return any(has_audio_suffix(part.strip(' "')) for part in re.split(f"[\n{separator}]", cell))


def _undo_spreadsheet(row: dict[str, Any], time_keys: list[str], separator: str, path: Path, line: int) -> None:
    """Undo a spreadsheet's formatting of a row, in place: `="007"` in the text, and decimal commas in times.

    Raise a UserError if the text was rounded to a number such as 1.2E+15.
    """
    text = row.get("target", "")
    if _ROUNDED_BY_EXCEL.fullmatch(text):
        raise error_at(
            path, line, f"a spreadsheet has rounded the text's digits to {text}. Format that column as text."
        )
    if protected := _EXCEL_TEXT.fullmatch(text):
        row["target"] = protected[1]
    for key in row.keys() & time_keys:
        could_be_thousands = separator != ";" and row[key][-4:-3] == ","
        if _DECIMAL_COMMA.fullmatch(row[key]) and not could_be_thousands:
            row[key] = row[key].replace(",", ".")
