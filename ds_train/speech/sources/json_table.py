"""JSON objects under other names than FunASR's: WeNet's data.list, and a Hugging Face audio folder's metadata.jsonl."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.columns import Columns
from ds_train.speech.sources.json_rows import first_row, read_rows
from ds_train.speech.sources.rows import mistake


class JsonTableSource(Source):
    """Its keys are found as a table's columns are."""

    def recognises(self, path: Path) -> bool:
        row = first_row(path)
        is_renamed = any(name in row for name in self.options.columns.values())
        return bool(row) and (is_renamed or not {"source", "target"} <= row.keys())

    def usual_folders(self, path: Path) -> list[Path]:
        if "file_name" in first_row(path):
            return [path.parent]
        return super().usual_folders(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        find_columns = lru_cache(partial(self._find_columns, path))  # rows need not have the same keys
        for number, values in read_rows(path):
            if not isinstance(values, dict):
                raise mistake(path, number, "expected an object")
            try:
                columns = find_columns(tuple(values))
                row = self._complete(columns.row(list(values.values())))
            except ValueError as error:
                raise mistake(path, number, error) from None
            yield number, columns.utterance(row, path, number)

    def _find_columns(self, path: Path, keys: tuple[str, ...]) -> Columns:
        columns = Columns(keys, self.options)
        columns.warn_of_names_not_found(path)
        return columns

    def _complete(self, row: dict[str, Any]) -> dict[str, Any]:
        """Hugging Face writes the audio as an object with a path."""
        source = row.get("source")
        if isinstance(source, dict) and "path" in source:
            return row | {"source": source["path"]}
        return row
