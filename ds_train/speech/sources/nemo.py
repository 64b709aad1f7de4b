"""NeMo's manifest: JSON objects with `audio_filepath`, `text`, `duration`, and perhaps `offset`."""

from pathlib import Path
from typing import Any

from ds_train.speech.audio import count_frames
from ds_train.speech.sources.json_rows import first_row
from ds_train.speech.sources.json_table import JsonTableSource
from ds_train.speech.sources.rows import number_in


class NemoSource(JsonTableSource):
    """Here `duration` is known to be in seconds, so it spares measuring the audio."""

    def recognises(self, path: Path) -> bool:
        return "audio_filepath" in first_row(path) and super().recognises(path)

    def _complete(self, row: dict[str, Any]) -> dict[str, Any]:
        if "duration" in row and not self.notes.columns.get("duration"):
            self.notes.columns["duration"] = "source_len"
        return {"source_len": count_frames(number_in(row, "duration") or 0)} | row
