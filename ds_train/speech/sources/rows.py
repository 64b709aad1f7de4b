"""Checks one row of a corpus, and makes an utterance of it. A source only has to give its rows these keys:

    source, target           the audio's path and the transcript, as strings; only these two are needed
    key                      by default the audio file's stem, which all spans of one file share
    start, end               a span of the file, in seconds
    source_len               the length in 10 ms frames; without it or `end`, the audio is measured
    target_len               the length in words or characters
    any of `_FIELDS`         strings that are passed on to the model's dataset

Other keys are dropped. A number may be given as a string.
"""

import json
import math
from pathlib import Path
from typing import Any

from ds_train.errors import UserError, closest
from ds_train.speech.audio import Clip, count_frames, default_key
from ds_train.speech.sources.base import Utterance

MAX_NUMBER = 2**31 - 1

_FIELDS = ("prompt", "text_language", "emo_target", "event_target", "with_or_wo_itn")


def utterance_from(row: Any, file: Path, line: int) -> Utterance:
    """`file` and `line` are for errors. As in FunASR, a target loses its spaces if its path holds "aishell"."""
    try:
        return _parse(row)
    except ValueError as error:
        raise UserError(f"{file}, line {line}: {error}") from None


def _parse(row: Any) -> Utterance:
    if not isinstance(row, dict):
        raise ValueError('expected an object such as {"source": "a.wav", "target": "text"}')
    path = _text(row, "source").strip()
    text = _text(row, "target").replace("\xa0", " ")
    if path.endswith("|"):
        raise ValueError(f"{row.get('key', 'source')} is a command, and commands are never run: {path[:200]}")
    # The AISHELL recipes rely on this.
    if "aishell" in path and row.get("text_language") != "en":
        text = text.replace(" ", "")

    clip = _clip(row, path)
    frames = _frames(row, clip)
    text_length = _text_length(row, text)
    if row.get("key") is None:
        key = default_key(path)
    else:
        key = _text(row, "key")
    fields = {name: _text(row, name) for name in _FIELDS if row.get(name) is not None}
    return Utterance(key, clip, text, frames, text_length, fields)


def _clip(row: dict[str, Any], path: str) -> Clip:
    start = _number(row, "start") or 0.0
    end = _number(row, "end")
    if end is not None and end <= start:
        raise ValueError(f"end ({end}) must be later than start ({start})")
    return Clip(path, start, end)


def _frames(row: dict[str, Any], clip: Clip) -> int | None:
    """A length of zero counts as not given."""
    stated = _number(row, "source_len")
    # A length beside a span may be the whole recording's, so it is not used.
    if clip.end is not None:
        return count_frames(clip.end - clip.start) or None
    if clip.start > 0 or stated is None:
        return None
    return int(stated) or None


def _text_length(row: dict[str, Any], text: str) -> int:
    stated = _number(row, "target_len")
    if stated is not None:
        return int(stated)
    if " " in text:
        return len(text.split())
    return len(text)


def _text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    if isinstance(value, str):
        return value
    if name in row:
        raise ValueError(f"{name} must be text, not {json.dumps(value, ensure_ascii=False)[:80]}")
    match = closest(name, [key for key in row if key != f"{name}_len"])
    if match:
        raise ValueError(f'"{name}" is missing; found "{match}"')
    raise ValueError(f'"{name}" is missing; found {list(row)[:10]}')


def _number(row: dict[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    number = _as_float(value)
    if not 0 <= number <= MAX_NUMBER:
        raise ValueError(f"{name} must be a number from 0 to {MAX_NUMBER:,}, not {str(value)[:80]!r}")
    return number


def _as_float(value: Any) -> float:
    """NaN for anything that is not a number."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (ValueError, TypeError):
        return math.nan
