"""Hugging Face's parquet files, whose audio is `bytes` and a `path`, or an `array` and a `sampling_rate`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from msgspec import structs

from ds_train.speech.sources import parquet_audio
from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.columns import Columns, audio_column_names, with_audio_column
from ds_train.speech.sources.nested import DEEPEST, keys_of_a_clip, prefix_of
from ds_train.speech.sources.notes import Notes, plain_name
from ds_train.speech.sources.parquet_file import ParquetTable
from ds_train.speech.sources.rows import mistake
from ds_train.text import MAX_LINE_CHARACTERS, head


class ParquetSource(Source):
    """A row cannot be read without its row group, so clips point into a copy of the audio, which `prepare` makes."""

    version = 2

    def recognises(self, path: Path) -> bool:
        return path.is_file() and (path.suffix.lower() == ".parquet" or head(path).startswith("PAR1\x15"))

    def usual_folders(self, path: Path) -> list[Path]:
        return [path.parent]

    def defines_folder(self, path: Path) -> bool:
        return True

    def prepare(self, paths: list[Path]) -> None:
        copies = []
        for path in paths:
            with ParquetTable(path) as table:
                _, audio = self._find_columns(table, Notes())
                if table.holds_audio(audio):
                    copies.append(parquet_audio.AudioCopy(path, audio, table.unpacked_bytes(audio)))
        parquet_audio.make_missing(copies)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        with ParquetTable(path) as table:
            columns, audio = self._find_columns(table, self.notes)
            copied: Iterator[Any] = repeat(None)
            if table.holds_audio(audio):
                copied = parquet_audio.AudioCopy(path, audio, table.unpacked_bytes(audio)).clips()

            rows = table.rows_without_audio(list(self._nested_columns(table).values()))
            for number, (cells, clip) in enumerate(zip(rows, copied, strict=False), start=1):
                row = columns.row(cells)
                if len(str(row.get("target"))) > MAX_LINE_CHARACTERS:
                    raise mistake(path, number, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
                if clip is None:
                    yield number, columns.utterance(row, path, number)
                    continue
                row["source"] = row.get("source") or f"{path.stem}-{number}.audio"
                utterance = columns.utterance(row, path, number, is_cut=True)
                yield number, structs.replace(utterance, clip=structs.replace(clip, channel=utterance.clip.channel))

    def _nested_columns(self, table: ParquetTable) -> dict[str, tuple[str, ...]]:
        """Name the fields of structs that may hold times or a channel."""
        audio_names = audio_column_names(self.options)
        return {
            prefix_of(name, audio_names) + ".".join([*inner, field]): (name, *inner, field)
            for (name, *inner), fields in table.struct_fields(DEEPEST).items()
            for field in keys_of_a_clip(fields)
        }

    def _find_columns(self, table: ParquetTable, notes: Notes) -> tuple[Columns, str]:
        """With the name of the audio's. A column that holds audio wins over one that only names a file."""
        options = self.options
        is_named = plain_name(options.columns.get("source") or "?") in map(plain_name, table.names)
        embedded = [name for name in table.names if table.holds_audio(name)]
        if len(embedded) == 1 and not is_named:
            options = replace(options, columns={**options.columns, "source": embedded[0]})
        elif "source" in table.names and not embedded:
            options = with_audio_column(
                options, dict(zip(table.names, next(table.rows_without_audio(), []), strict=False))
            )
        try:
            columns = Columns([*table.names, *self._nested_columns(table)], options, notes)
        except ValueError as error:
            raise mistake(table.path, 0, error) from None
        return columns, table.names[columns.keys.index("source")]
