"""Finds which columns of a table hold the audio and the text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_train.log import warn_once
from ds_train.speech.sources.base import ReadOptions, Utterance
from ds_train.speech.sources.rows import mistake, utterance_from

# For each key of a row, the usual names of its column. A later group is used only where there is none of an earlier.
_USUAL_NAMES = {
    "source": (
        "audio audio_filepath audio_path audio_file audio_filename file_name filename filepath file_path "
        "wav wav_path wav_file wav_filename path",
        "source",
        "file recording clip 音频",
    ),
    "target": ("text txt sentence transcript transcription", "target", "normalized_text wrd words 文本"),
    "key": ("key", "utt_id utterance_id uttid utt", "id"),
    "start": ("start", "start_time begin begin_time start_s start_sec start_seconds"),
    "end": ("end", "end_time end_s end_sec end_seconds", "stop"),
    "language": ("language", "lang", "locale"),
}
_MEANINGS = {"source": "audio", "target": "text"}
_COLUMNS_LISTED = 30


class Columns:
    """Turns the rows under one header into utterances. Making it raises `ValueError` if the header will not do."""

    def __init__(self, header: Sequence[str], options: ReadOptions) -> None:
        self._header = list(header)
        self._options = options
        self._names = [_plain(name) for name in header]
        self._positions: dict[str, int] = {}
        for key in options.columns:
            self._take_named(key)
        if "source" in self._names and "target" in self._names:  # FunASR's own pair
            self._positions = {key: self._names.index(key) for key in _MEANINGS} | self._positions
        has_nemos_span = "offset" in self._names and "duration" in self._names
        for key in _USUAL_NAMES:
            if not (has_nemos_span and key in ("start", "end")):
                self._take_usual(key)
        self._require("source")
        if options.needs_text:
            self._require("target")

        # A column that lost its name to another travels under a longer one.
        self.keys = [f"other_{name}" if name in _USUAL_NAMES else name for name in self._names]
        for key, position in self._positions.items():
            self.keys[position] = key

    def warn_of_names_not_found(self, path: Path) -> None:
        """One setting serves all the sets of a run, and some of those may have the usual names."""
        for key, name in self._options.columns.items():
            if _plain(name) not in self._names and key in self._positions:
                used = self._header[self._positions[key]]
                warn_once(f"{path} has no column {name} (dataset_conf.columns.{key}), so {used} is used")

    def row(self, cells: Sequence[Any]) -> dict[str, Any]:
        """An empty cell is as good as none, but for the text."""
        row = {key: cell for key, cell in zip(self.keys, cells, strict=False) if cell != "" or key == "target"}
        if not self._options.needs_text:
            row["target"] = ""
        return row

    def utterance(self, row: dict[str, Any], path: Path, line: int) -> Utterance:
        for key, meaning in _MEANINGS.items():
            if key not in row:
                raise mistake(path, line, f"the {meaning} is missing from column {self._header[self._positions[key]]}")
        return utterance_from(row, path, line)

    def _take_named(self, key: str) -> None:
        name = _plain(self._options.columns[key])
        if name in self._names:
            self._positions[key] = self._names.index(name)

    def _take_usual(self, key: str) -> None:
        for group in _USUAL_NAMES[key]:
            found = [position for position in self._free_positions() if self._names[position] in group.split()]
            if key in self._positions or not found:
                continue
            if len(found) > 1 and key in _MEANINGS:
                names = " and ".join(self._header[position] for position in found)
                raise AmbiguousColumns(
                    f"the columns {names} could each hold the {_MEANINGS[key]}. Choose with dataset_conf.columns.{key}."
                )
            self._positions[key] = found[0]

    def _free_positions(self) -> list[int]:
        return [position for position in range(len(self._names)) if position not in self._positions.values()]

    def _require(self, key: str) -> None:
        if key in self._positions:
            return
        seen = ", ".join(name[:40] for name in self._header[:_COLUMNS_LISTED])
        wanted = f"for the {_MEANINGS[key]}"
        if key in self._options.columns:
            wanted = f"named {self._options.columns[key]}"
        raise ValueError(
            f"found no column {wanted} among: {seen}\n"
            "  Name the columns in a header, or with ++dataset_conf.columns='{source: AUDIO, target: TEXT}'."
        )


class AmbiguousColumns(ValueError):
    """The line is a header, but two of its columns could hold the same thing."""


def _plain(name: str) -> str:
    """`Start (s)` becomes `start_s`."""
    return re.sub(r"[\s()-]+", "_", name.lower()).strip("_")
