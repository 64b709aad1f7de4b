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
# FunASR's datasets read these, so any value that is not text is an error.
_FUNASR_FIELDS = ("prompt", "text_language", "emo_target", "event_target", "with_or_wo_itn")
# The fields that go into an utterance's labels, beside its text.
LABEL_FIELDS = (*_FUNASR_FIELDS, "language", "lang", "locale")
LANGUAGE_FIELDS = ("text_language", "language", "lang", "locale")  # by precedence; the first is FunASR's own
KEYS_WITH_A_MEANING = _USUAL_KEYS.union(LABEL_FIELDS)


def utterance_from(row: Any, file: Path, line: int, options: ReadOptions = USUAL_OPTIONS) -> Utterance:
    """Check a row, and turn it into an utterance.

    Args:
        row: A dict with the keys that this module's docstring lists.
        file: The manifest, for error messages.
        line: The row's line number for error messages, or 0 if there is none.
        options: The options that the manifest is read with.

    Raises:
        UserError: A key is missing, or a value is not valid.
    """
    try:
        return _parse(row, options)
    except ValueError as error:
        raise error_at(file, line, error) from None
    except RecursionError:
        raise error_at(file, line, "nested too deeply") from None


def error_at(file: Path, line: int, problem: object) -> UserError:
    """Return a UserError whose message starts with the file and the line. Line 0 is left out."""
    if line == 0:
        return UserError(f"{file}: {problem}")
    return UserError(f"{file}, line {line}: {problem}")


def text_in(row: dict[str, Any], name: str) -> str:
    """Return a row's value as text. Raise `ValueError` if it is missing, or is neither a string nor an integer."""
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
    """Return a row's value as a number, or None if it is missing or empty.

    Raise `ValueError` unless it is from 0 to `MAX_NUMBER`. The keys of a span may also hold a time such as
    00:01:02.500.
    """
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
    """Return the number of words in a text, or the number of characters if it has no spaces."""
    if " " in text:
        return len(text.split())
    return len(text)


def fields_of(row: dict[str, Any]) -> dict[str, str]:
    """Return a row's extra values, such as its speaker, as strings. Empty and nested values are left out."""
    fields = {}
    for name, value in row.items():
        if name in _FUNASR_FIELDS and value is not None:
            fields[name] = text_in(row, name)
        elif name not in _OWN_KEYS and isinstance(value, str | int | float) and value != "":
            fields[name] = without_secrets(str(value))
    return fields


def without_secrets(text: str) -> str:
    """Return the text with its password and query masked, if it is a URL.

    Many corpora name the web page that a recording is from, and an index that holds a URL's query would not be cached.
    """
    return redacted(text) if is_url(text) else text


class _Basics(msgspec.Struct):
    """The keys that most rows have. If their types are already right, msgspec checks them much faster than Python."""

    source: str
    target: str
    key: str | None = None
    source_len: _Length | None = None
    target_len: _Length | None = None


def _basics_of(row: Any) -> _Basics:
    """Return the source, target, key and lengths of a row. Raise `ValueError` if the row is invalid.

    This is the slow path for rows that msgspec rejected, such as those with numbers as strings.
    """
    if not isinstance(row, dict):
        raise ValueError('expected an object such as {"source": "a.wav", "target": "text"}')
    key = None if row.get("key") is None else text_in(row, "key")
    lengths = [_whole_number(row, name) for name in ("source_len", "target_len")]
    return _Basics(text_in(row, "source"), text_in(row, "target"), key, *lengths)


def _parse(row: Any, options: ReadOptions) -> Utterance:
    """Turn a row into an utterance, or raise `ValueError`.

    This runs for millions of rows, so usual rows take a fast path.
    """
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
    """Return a row's value rounded down to an integer, or None if it is missing. A bad value raises a ValueError."""
    number = number_in(row, name)
    return None if number is None else int(number)


def _clip(row: dict[str, Any], path: str) -> Clip:
    """Return the clip of `path` with the row's span. Raise `ValueError` if it does not end after it starts."""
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
    """Convert a value to a float, or to NaN if it is not a number."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan
