"""Reads the tables without a header in which LJSpeech and FLEURS are published."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ds_train.speech.audio.clips import exists, has_audio_suffix
from ds_train.speech.corpus.formats.tables import LINES_ABOVE_THE_HEADER, TableSource
from ds_train.speech.corpus.rows.utterances import error_at, utterance_from
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.text import head, read_lines


class _HeaderlessSource(Source):
    """Reads a table whose columns have fixed places. Quotes mean nothing in it, and the first rows may be a title."""

    separator: str
    layout: str  # of a row, for error messages

    @abstractmethod
    def _audio(self, table: Path, cells: list[str]) -> Path:
        """Return the path of the audio file that a row of at least two cells names."""

    @abstractmethod
    def _text_columns(self, rows: list[list[str]]) -> list[int]:
        """Return, for each row, the number of the column that has its transcript. Columns count from 1."""

    def recognises(self, path: Path) -> bool:
        """Return whether the table has no header, and one of its first rows names audio that is in its usual place."""
        table = self.listing(path)
        if not table.is_file():
            return False
        rows = map(self._cells, head(table).splitlines()[:LINES_ABOVE_THE_HEADER])
        has_audio = any(self._names_audio(table, cells) for cells in rows)
        return has_audio and not TableSource().with_options(self.options).has_header(table)

    def files(self, path: Path) -> list[Path]:
        """Return a list with the table."""
        return [self.listing(path)]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield each row's utterance with its line number. `dataset_conf.columns.target` may choose another text."""
        table = self.listing(path)
        lines = [(number, self._cells(line)) for number, line in read_lines(table)]
        first = next(position for position, (_, cells) in enumerate(lines) if self._names_audio(table, cells))
        width = len(lines[first][1])
        chosen = self.options.columns.get("target") or ""
        names = [str(number) for number in range(1, width + 1)]
        self.notes.add_columns(names)
        usual = self._text_columns([cells for _, cells in lines])
        for position, (number, cells) in enumerate(lines):
            if not any(cells) or (position < first and len(cells) != width):
                continue
            column = int(chosen) if chosen in names else usual[position]
            if not max(2, column) <= len(cells) <= max(width, 3):
                raise error_at(table, number, f"expected: {self.layout}")
            self.notes.columns[str(column)] = "target"
            row = {"source": str(self._audio(table, cells).absolute()), "target": cells[column - 1]}
            yield number, utterance_from(row, table, number, self.options)

    def _cells(self, line: str) -> list[str]:
        """Split a line into its cells."""
        return [cell.strip() for cell in line.split(self.separator)]

    def _names_audio(self, table: Path, cells: list[str]) -> bool:
        """Return whether a row names an audio file that exists."""
        return len(cells) > 1 and has_audio_suffix(str(audio := self._audio(table, cells))) and exists(str(audio))


class LjSpeechSource(_HeaderlessSource):
    """Reads LJSpeech's `metadata.csv`, or the folder that holds it. The normalized text is used if a row has one."""

    separator = "|"
    layout = "id|text|normalized text"

    def listing(self, path: Path) -> Path:
        """Return the table: the path itself, or a folder's `metadata.csv`."""
        return path / "metadata.csv" if path.is_dir() else path

    def _audio(self, table: Path, cells: list[str]) -> Path:
        return table.parent / "wavs" / f"{cells[0]}.wav"

    def _text_columns(self, rows: list[list[str]]) -> list[int]:
        # Corpora of several speakers borrow this layout, with a speaker's name in the third column.
        texts, thirds = ({cells[column] for cells in rows if len(cells) > 2} for column in (1, 2))
        names_speakers = 2 * len(thirds) <= len(texts) and not any(" " in cell for cell in thirds)
        return [3 if len(cells) > 2 and cells[2] and not names_speakers else 2 for cells in rows]


class FleursSource(_HeaderlessSource):
    """Reads a split of FLEURS, such as `dev.tsv`. The raw text is used, which has its case and punctuation."""

    separator = "\t"
    layout = "id, file name, raw text and further columns, with tabs between them"

    def _audio(self, table: Path, cells: list[str]) -> Path:
        return table.parent / f"audio/{table.name.partition('.')[0]}/{cells[1]}"

    def _text_columns(self, rows: list[list[str]]) -> list[int]:
        return [3] * len(rows)
