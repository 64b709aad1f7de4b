"""FunASR's manifest: JSON objects with `source` and `target`."""

from collections.abc import Iterator
from pathlib import Path

from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.json_rows import is_json, read_rows
from ds_train.speech.sources.rows import utterance_from


class JsonSource(Source):
    """Takes any JSON file that no narrower format has claimed, and says what is wrong with it."""

    def recognises(self, path: Path) -> bool:
        return is_json(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        needs_text = self.options.needs_text
        for number, row in read_rows(path):
            if not needs_text and isinstance(row, dict):
                row["target"] = ""
            yield number, utterance_from(row, path, number)
