"""Reads SpeechBrain's JSON: one object that has an entry for each utterance's id."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ds_train.speech.audio.clips import exists
from ds_train.speech.corpus.formats.json_lines import is_json
from ds_train.speech.corpus.notes import plain_name
from ds_train.speech.corpus.rows.columns import Columns, audio_column_names
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.text import head, read_text

_FIRST_KEY = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*(?=\{)')
_PLACEHOLDER = re.compile(r"^\{\w+\}[/\\]*")  # such as {data_root}
_FIRST_ENTRY_CHARACTERS = 2**16
# An entry often has the same value under several names, so these decide.
_USUAL_COLUMNS = {"source": "wav", "target": "wrd"}
_IN_SAMPLES = {"start": "start_sample", "stop": "stop_sample"}


class SpeechBrainSource(Source):
    """Reads SpeechBrain's JSON. A path's placeholder, such as `{data_root}`, stands for a folder near the file."""

    def recognises(self, path: Path) -> bool:
        """Return whether the file is a JSON object whose first entry, under a key with no other meaning, has audio."""
        return bool(self._first_audio(path))

    def usual_folders(self, path: Path) -> list[Path]:
        """Return the usual folders, and the one folder below or beside the file's own that has the first audio."""
        folder, audio = path.absolute().parent, self._first_audio(path)
        found = {each for above in (folder, folder.parent) for each in above.iterdir() if _holds(each, audio)}
        return [*super().usual_folders(path), *(found if len(found) == 1 else ())]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield each entry's utterance. The whole file is parsed at once, so there are no line numbers."""
        try:
            entries = json.loads(read_text(path), parse_float=str)  # a transcript such as 1.50 stays as it is
        except json.JSONDecodeError as error:
            raise error_at(path, error.lineno, f"not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise error_at(path, 0, "a number is too long, or the JSON is nested too deeply") from None
        find_columns = lru_cache(self._find_columns)
        for key, entry in entries.items():
            if not isinstance(entry, dict):
                raise error_at(path, 0, f"{key[:80]}: expected an object")
            values = {"key": key} | self._flattened(entry)
            try:
                columns = find_columns(tuple(values))
            except ValueError as error:
                raise error_at(path, 0, f"{key[:80]}: {error}") from None
            yield 0, columns.utterance(columns.row(list(values.values())), path, 0)

    def _find_columns(self, keys: tuple[str, ...]) -> Columns:
        """Return the roles of an entry's keys."""
        usual = {role: name for role, name in _USUAL_COLUMNS.items() if name in keys}
        return Columns(keys, replace(self.options, columns=usual | dict(self.options.columns)), self.notes)

    def _flattened(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Return an entry with plain audio paths, and with its span under names that say that it counts samples."""
        values = dict(entry)
        for name, value in entry.items():
            if plain_name(name) not in audio_column_names(self.options):
                continue
            if isinstance(value, dict):
                values |= {key: value[key] for key in _IN_SAMPLES if key in value}
                value = value.get("file")
            values[name] = _PLACEHOLDER.sub("", value) if isinstance(value, str) else value
        return {_IN_SAMPLES.get(name, name): value for name, value in values.items()}

    def _first_audio(self, path: Path) -> str:
        """Return the audio path of the first entry, or "" if the file is not in this format."""
        text = head(path, _FIRST_ENTRY_CHARACTERS) if is_json(path) else ""
        key = _FIRST_KEY.match(text)
        if key is None:
            return ""
        try:
            entry, end = json.JSONDecoder().raw_decode(text, key.end())
        except (ValueError, RecursionError):
            return ""
        rest = text[end:].lstrip()
        is_keyed = rest == "}" or bool(_FIRST_KEY.match("{" + rest.removeprefix(",")))
        names = audio_column_names(self.options)
        if not is_keyed or plain_name(key[0].split('"')[1]) in names:  # a JSON line may start with its audio's object
            return ""
        paths = (value for name, value in self._flattened(entry).items() if plain_name(name) in names)
        return next((value for value in paths if isinstance(value, str)), "")


def _holds(folder: Path, relative: str) -> bool:
    """Return whether a folder holds the file at this relative path. One that cannot be searched does not."""
    return not Path(relative).is_absolute() and exists(str(folder / relative))
