"""FunASR's manifest: JSON objects with `source` and `target`."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.clip_columns import ClipColumns
from ds_train.speech.sources.json_rows import is_json, read_rows
from ds_train.speech.sources.nested import with_nested_columns
from ds_train.speech.sources.rows import KEYS_WITH_A_MEANING, mistake


class JsonSource(Source):
    """Takes any JSON file that no narrower format has claimed, and says what is wrong with it."""

    def recognises(self, path: Path) -> bool:
        return is_json(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        needs_text = self.options.needs_text
        ignored = ["key"] if self.options.ignores("key") else []
        if self.options.ignores("language"):
            ignored += ["text_language", "language", "lang", "locale"]
        find_columns = lru_cache(self._find_columns)  # rows need not have the same keys
        for number, row in read_rows(path):
            if not isinstance(row, dict):
                raise mistake(path, number, 'expected an object such as {"source": "a.wav", "target": "text"}')
            row = with_nested_columns(row)
            if ignored:
                row = {f"other_{key}" if key in ignored else key: value for key, value in row.items()}
            if not needs_text:
                row["target"] = ""
            yield number, find_columns(tuple(row)).utterance(row, path, number)

    def _find_columns(self, keys: tuple[str, ...]) -> ClipColumns:
        self.notes.add_columns(keys)
        self.notes.columns |= {key: key for key in keys if key in KEYS_WITH_A_MEANING}
        others = {key: key for key in keys if key not in KEYS_WITH_A_MEANING}
        return ClipColumns(others, self.options, self.notes, is_funasrs=True)
