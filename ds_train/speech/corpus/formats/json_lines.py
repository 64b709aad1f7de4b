"""Reads manifests in JSON: an object on each line, or one array of objects.

`JsonSource` reads FunASR's format, `NemoSource` reads NeMo's, and `JsonTableSource` reads objects with other keys.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import structs

from ds_train.speech.audio.reading import count_frames
from ds_train.speech.corpus.notes import plain_name
from ds_train.speech.corpus.rows.clip_columns import CLIP_ROLES, ClipColumns, with_nested_columns
from ds_train.speech.corpus.rows.columns import Columns, audio_column_names, with_audio_column
from ds_train.speech.corpus.rows.utterances import KEYS_WITH_A_MEANING, LANGUAGE_FIELDS, error_at, number_in
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils import unpacking
from ds_train.utils.errors import UserError
from ds_train.utils.text import MAX_LINE_CHARACTERS, head, read_lines, read_text

BYTE_RANGE = "source_bytes"  # the key of [offset, size], for audio inside an archive

_Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
# Python's json writes NaN, Infinity and half surrogate pairs (\ud800). Its reader accepts them, and msgspec does not.
_ONLY_IN_PYTHONS_JSON = re.compile(rb"NaN|Infinity|(?<=\\u)[dD]")
_TRAILING_COMMA = re.compile(rb",\s*]\Z")
_USUAL_ROW_CHARACTERS = 8192


def is_json(path: Path) -> bool:
    """Return whether a file looks like JSON, by its suffix or else by its first character."""
    if path.is_dir():
        return False
    return unpacking.plain_suffix(path) in (".jsonl", ".json") or head(path).startswith(("{", "["))


def first_row(path: Path) -> dict[str, Any]:
    """Return the first object of a JSON file, by which its format is recognised.

    Return {} if there is none. Reading the file then reports why.
    """
    if not is_json(path):
        return {}
    for characters in (_USUAL_ROW_CHARACTERS, MAX_LINE_CHARACTERS):
        try:
            row, _ = json.JSONDecoder().raw_decode(head(path, characters).removeprefix("[").lstrip())
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            return row
    return {}


def read_rows(path: Path, fraction: type[str] | type[float] = str) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the parsed value of each row of a JSON lines file or a JSON array.

    `fraction` is the type for numbers such as 1.50. The default, `str`, keeps such a transcript from becoming 1.5.
    """
    fast = msgspec.json.Decoder(float_hook=fraction)
    lenient = json.JSONDecoder(parse_float=fraction)
    for number, text in _split_array(path) if head(path).startswith("[") else read_lines(path):
        try:
            row = fast.decode(text)
        except (msgspec.DecodeError, RecursionError):
            row = _decode_leniently(lenient, text, f"{path}, line {number}")
        yield number, row


def _decode_leniently(decoder: json.JSONDecoder, text: str, where: str) -> Any:
    """Parse a row with Python's json, which accepts more than msgspec. On failure raise a UserError with `where`."""
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}: not valid JSON at column {error.colno}: {error.msg}\n  Each line must hold one whole object."
        ) from None
    except ValueError:
        raise UserError(f"{where}: a number is too long") from None
    except RecursionError:
        raise UserError(f"{where}: nested too deeply") from None


def _split_array(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and the JSON text of each element of an array file.

    The elements are not parsed here, because all of them together would fill memory.
    """
    content = _TRAILING_COMMA.sub(b"]", read_text(path).encode())
    # msgspec only finds where each element is, so what it would reject is replaced with as many digits.
    standard = _ONLY_IN_PYTHONS_JSON.sub(lambda match: b"1" * len(match[0]), content)
    try:
        elements = msgspec.json.decode(standard, type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        problem, _, byte = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        line = 1 + content.count(b"\n", 0, int(byte.rstrip(")") or len(content)))
        raise error_at(path, line, f"not valid JSON: {problem}") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None

    line, start, end = 1, 0, content.index(b"[") + 1
    for element in elements:
        previous_start, start = start, standard.index(element, end)
        end = start + len(element)
        line += content.count(b"\n", previous_start, start)
        yield line, content[start:end].decode()


def _in_archive(utterance: Utterance, byte_range: Any, path: Path, line: int) -> Utterance:
    """Return the utterance with its audio at a range of bytes in its file. Raise a UserError for an invalid range."""
    try:
        offset, size = msgspec.convert(byte_range, tuple[_Bytes, _Bytes])
    except msgspec.ValidationError:
        raise error_at(path, line, f"{BYTE_RANGE} must be [offset, size], in bytes") from None
    return structs.replace(utterance, clip=structs.replace(utterance.clip, offset=offset, size=size))


class JsonSource(Source):
    """Reads FunASR's manifests, whose objects have `source` and `target`.

    It also accepts any JSON file that no other format recognises, in order to report what is wrong with it.
    """

    def recognises(self, path: Path) -> bool:
        """Return whether the file looks like JSON, whatever its keys."""
        return is_json(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterance of each JSON object in FunASR's format, with its line number."""
        needs_text = self.options.needs_text
        ignored = ["key"] if self.options.ignores("key") else []
        if self.options.ignores("language"):
            ignored += LANGUAGE_FIELDS
        find_columns = lru_cache(self._find_columns)  # rows need not have the same keys
        for number, row in read_rows(path):
            if not isinstance(row, dict):
                raise error_at(path, number, 'expected an object such as {"source": "a.wav", "target": "text"}')
            row = with_nested_columns(row)
            if ignored:
                row = {f"other_{key}" if key in ignored else key: value for key, value in row.items()}
            if not needs_text or (self.options.keeps_unlabelled and row.get("target") is None):
                row["target"] = ""
            byte_range = row.pop(BYTE_RANGE, None)
            utterance = find_columns(tuple(row)).utterance(row, path, number)
            yield number, utterance if byte_range is None else _in_archive(utterance, byte_range, path, number)

    def _find_columns(self, keys: tuple[str, ...]) -> ClipColumns:
        """Record these JSON keys as the manifest's columns, and return a reader of the times and channels in them."""
        self.notes.add_columns(keys)
        self.notes.columns |= {key: key for key in keys if key in KEYS_WITH_A_MEANING}
        others = {key: key for key in keys if key not in KEYS_WITH_A_MEANING}
        return ClipColumns(others, self.options, self.notes, is_funasr_format=True)


class JsonTableSource(Source):
    """Reads JSON objects whose keys are matched like the columns of a table.

    Examples are WeNet's data.list, and the metadata.jsonl of a Hugging Face audio folder.
    """

    def recognises(self, path: Path) -> bool:
        """Return whether the first JSON row lacks `source` or `target`, so that its keys are matched like a header.

        Also True if the row has a key, other than a time or a channel, that `dataset_conf.columns` names, or if
        `source` only holds an origin such as "youtube". False if there is no first row.
        """
        row = first_row(path)
        named = with_audio_column(self.options, row).columns
        names = {plain_name(name) for role, name in named.items() if name and role not in CLIP_ROLES}
        is_renamed = not names.isdisjoint(map(plain_name, row))
        return bool(row) and (is_renamed or not {"source", "target"} <= row.keys())

    def usual_folders(self, path: Path) -> list[Path]:
        """Return where relative paths start. For a Hugging Face audio folder, that is only the file's own folder."""
        if self.defines_folder(path):
            return [path.parent]
        return super().usual_folders(path)

    def defines_folder(self, path: Path) -> bool:
        """Return whether this is the metadata of a Hugging Face audio folder, whose paths start beside it."""
        return "file_name" in first_row(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterance of each JSON object with its line number, finding the audio and the text by key."""
        options = with_audio_column(self.options, first_row(path))
        find_columns = lru_cache(lambda keys: Columns(keys, options, self.notes))  # rows need not have the same keys
        audio_names = audio_column_names(options)
        for number, values in read_rows(path):
            if not isinstance(values, dict):
                raise error_at(path, number, "expected an object")
            values = with_nested_columns(values, audio_names)
            try:
                columns = find_columns(tuple(values))
                row = self._normalize_row(columns.row(list(values.values())))
            except ValueError as error:
                raise error_at(path, number, error) from None
            yield number, columns.utterance(row, path, number)

    def _normalize_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with `source` as a path, if it is an object with a path, as Hugging Face writes it."""
        source = row.get("source")
        if isinstance(source, dict) and "path" in source:
            return row | {"source": source["path"]}
        return row


class NemoSource(JsonTableSource):
    """Reads NeMo's manifests, whose objects have `audio_filepath`, `text`, `duration`, and perhaps `offset`."""

    def recognises(self, path: Path) -> bool:
        """Return whether the first JSON row has `audio_filepath`, and is not read as FunASR's format."""
        return "audio_filepath" in first_row(path) and super().recognises(path)

    def _normalize_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with a `source_len` computed from `duration`, so that the audio need not be measured."""
        if "duration" in row and not self.notes.columns.get("duration"):
            self.notes.columns["duration"] = "source_len"
        return {"source_len": count_frames(number_in(row, "duration") or 0)} | row
