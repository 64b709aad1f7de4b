"""Checks one row of a corpus, and makes an utterance of it. A source only has to give its rows these keys:

    source, target           the audio's path and the transcript; only these two are needed
    key                      by default the audio file's stem, which all spans of one file share
    start, end               a span of the file, in seconds or as 00:01:02.500
    offset, duration         in place of those; `duration` alone is no span
    source_len               the length in 10 ms frames; without it or a span's end, the audio is measured
    target_len               the length in words or characters

Other keys that hold text or a number become the utterance's fields. A number may be given as a string.
For a format whose columns have names, `columns.Columns` finds these keys, other units of time, and the channel.
"""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ds_train.speech.audio.clips import Clip, default_key, is_url
from ds_train.speech.audio.reading import count_frames
from ds_train.speech.corpus.rows.times import parse_time
from ds_train.speech.corpus.source import USUAL_OPTIONS, ReadOptions, Utterance
from ds_train.utils.errors import UserError, closest
from ds_train.utils.redaction import redacted

MAX_NUMBER = 2**31 - 1
SPAN_KEYS = frozenset(["start", "end", "offset", "duration"])

_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_NUMBER)]
_USUAL_KEYS = frozenset(["key", "source", "target", "source_len", "target_len"])
_OWN_KEYS = _USUAL_KEYS | SPAN_KEYS
# FunASR's datasets read these, so anything but text in them is a mistake.
_FUNASR_FIELDS = ("prompt", "text_language", "emo_target", "event_target", "with_or_wo_itn")
# The fields that go into an utterance's labels, beside its text.
LABEL_FIELDS = (*_FUNASR_FIELDS, "language", "lang", "locale")
KEYS_WITH_A_MEANING = _USUAL_KEYS.union(LABEL_FIELDS)


def utterance_from(row: Any, file: Path, line: int, options: ReadOptions = USUAL_OPTIONS) -> Utterance:
    """Check a row, and make an utterance of it. `file` and `line` are for errors."""
    try:
        return _parse(row, options)
    except ValueError as error:
        raise mistake(file, line, error) from None
    except RecursionError:
        raise mistake(file, line, "nested too deeply") from None


def mistake(file: Path, line: int, problem: object) -> UserError:
    if line == 0:
        return UserError(f"{file}: {problem}")
    return UserError(f"{file}, line {line}: {problem}")


def text_in(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if name in row:
        raise ValueError(f"{name} must be text, not {json.dumps(value, ensure_ascii=False, default=repr)[:80]}")
    match = closest(name, [key for key in row if key != f"{name}_len"])
    if match:
        raise ValueError(f'"{name}" is missing; found "{match}"')
    raise ValueError(f'"{name}" is missing; found {list(row)[:10]}')


def number_in(row: dict[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    number = value
    if type(value) is not float:
        number = parse_time(value) if name in SPAN_KEYS else _as_float(value)
    if not 0 <= number <= MAX_NUMBER:
        raise ValueError(f"{name} must be a number from 0 to {MAX_NUMBER:,}, not {str(value)[:80]!r}")
    return number


def count_words(text: str) -> int:
    """Or characters, in a text without spaces."""
    if " " in text:
        return len(text.split())
    return len(text)


def fields_of(row: dict[str, Any]) -> dict[str, str]:
    fields = {}
    for name, value in row.items():
        if name in _FUNASR_FIELDS and value is not None:
            fields[name] = text_in(row, name)
        elif name not in _OWN_KEYS and isinstance(value, str | int | float) and value != "":
            fields[name] = without_secrets(str(value))
    return fields


def without_secrets(text: str) -> str:
    """An index that holds a URL's query is not cached, and many corpora say which web page a recording is from."""
    return redacted(text) if is_url(text) else text


class _Basics(msgspec.Struct):
    """What every row has. Where these have the right types already, msgspec checks them much faster than Python."""

    source: str
    target: str
    key: str | None = None
    source_len: _Length | None = None
    target_len: _Length | None = None


def _basics_of(row: Any) -> _Basics:
    if not isinstance(row, dict):
        raise ValueError('expected an object such as {"source": "a.wav", "target": "text"}')
    key = None if row.get("key") is None else text_in(row, "key")
    lengths = [_whole_number(row, name) for name in ("source_len", "target_len")]
    return _Basics(text_in(row, "source"), text_in(row, "target"), key, *lengths)


def _parse(row: Any, options: ReadOptions) -> Utterance:
    """This runs for each of millions of lines, so a usual row takes a short way."""
    try:
        basics = msgspec.convert(row, _Basics)
    except msgspec.ValidationError:
        basics = _basics_of(row)
    path = basics.source.strip()
    text = basics.target.replace("\xa0", " ")
    if path.endswith("|"):
        raise ValueError(f"{row.get('key', 'source')} is a command, and commands are never run: {path[:200]}")
    if options.joins_aishell_words and "aishell" in path and row.get("text_language") != "en":
        text = text.replace(" ", "")

    key = default_key(path) if basics.key is None else basics.key
    frames = basics.source_len or None  # a length of zero counts as not given
    text_length = count_words(text) if basics.target_len is None else basics.target_len
    if _USUAL_KEYS.issuperset(row):
        return Utterance(key, Clip(path), text, frames, text_length, {})

    clip = _clip(row, path)
    # A length beside a span may be the whole recording's, so it is not used.
    if clip.end is not None:
        frames = count_frames(clip.end - clip.start) or None
    elif clip.start > 0:
        frames = None
    return Utterance(key, clip, text, frames, text_length, fields_of(row))


def _whole_number(row: dict[str, Any], name: str) -> int | None:
    number = number_in(row, name)
    return None if number is None else int(number)


def _clip(row: dict[str, Any], path: str) -> Clip:
    start = number_in(row, "start")
    end = number_in(row, "end")
    if start is None:
        start = number_in(row, "offset")
    if end is None and start is not None and (seconds := number_in(row, "duration")):
        end = start + seconds
    start = float(start or 0)
    if end is None:
        return Clip(path, start)
    if end <= start:
        raise ValueError(f"end ({end}) must be later than start ({start})")
    return Clip(path, start, float(end))


def _as_float(value: Any) -> float:
    """NaN for anything that is not a number."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan
