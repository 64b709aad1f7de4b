"""JSON objects under other names than FunASR's: WeNet's data.list, and a Hugging Face audio folder's metadata.jsonl."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.clip_columns import CLIP_ROLES
from ds_train.speech.sources.columns import Columns, audio_column_names, with_audio_column
from ds_train.speech.sources.json_rows import first_row, read_rows
from ds_train.speech.sources.nested import with_nested_columns
from ds_train.speech.sources.notes import plain_name
from ds_train.speech.sources.rows import mistake


class JsonTableSource(Source):
    """Its keys are found as a table's columns are."""

    def recognises(self, path: Path) -> bool:
        row = first_row(path)
        named = with_audio_column(self.options, row).columns
        names = {plain_name(name) for role, name in named.items() if name and role not in CLIP_ROLES}
        is_renamed = not names.isdisjoint(map(plain_name, row))
        return bool(row) and (is_renamed or not {"source", "target"} <= row.keys())

    def usual_folders(self, path: Path) -> list[Path]:
        if self.defines_folder(path):
            return [path.parent]
        return super().usual_folders(path)

    def defines_folder(self, path: Path) -> bool:
        return "file_name" in first_row(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        options = with_audio_column(self.options, first_row(path))
        find_columns = lru_cache(lambda keys: Columns(keys, options, self.notes))  # rows need not have the same keys
        audio_names = audio_column_names(options)
        for number, values in read_rows(path):
            if not isinstance(values, dict):
                raise mistake(path, number, "expected an object")
            values = with_nested_columns(values, audio_names)
            try:
                columns = find_columns(tuple(values))
                row = self._complete(columns.row(list(values.values())))
            except ValueError as error:
                raise mistake(path, number, error) from None
            yield number, columns.utterance(row, path, number)

    def _complete(self, row: dict[str, Any]) -> dict[str, Any]:
        """Hugging Face writes the audio as an object with a path."""
        source = row.get("source")
        if isinstance(source, dict) and "path" in source:
            return row | {"source": source["path"]}
        return row
