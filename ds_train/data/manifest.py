"""The manifest reader: JSON lines, a JSON array, a Kaldi folder, or a list of those."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.data import kaldi
from ds_train.errors import UserError, closest
from ds_train.text import first_character, read_lines, read_text

MAX_NESTING = 32
MAX_LENGTH = 2**31 - 1

_TAGS = ("prompt", "text_language", "emo_target", "event_target", "with_or_wo_itn")
# Numbers stay as they were written, so that a transcript of 1.50 is not read as 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_STRING = re.compile(r'"(?:[^"\\]+|\\.)*"?')
_SPACE = re.compile(r"\s*")


class Utterance(NamedTuple):
    key: str
    source: str
    target: str
    source_len: int | None  # 10 ms frames; None where the manifest does not say
    target_len: int
    start: float
    end: float | None
    tags: dict[str, str]


def list_manifests(path: Path) -> list[Path]:
    """The manifests that `path` stands for: itself, or those that it lists."""
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"manifest not found: {path}")
    if path.name == "wav.scp":
        return [path.parent]
    if path.is_dir() or path.suffix.lower() in (".jsonl", ".json") or first_character(path) in ("{", "["):
        return [path]
    manifests = []
    for number, line in read_lines(path):
        found = [place for place in (Path(line), path.parent / line) if _exists(place)]
        if not found:
            raise UserError(
                f"{path}, line {number}: manifest not found: {line[:200]}\n"
                "  A file that does not hold JSON is read as a list of manifests, one path a line."
            )
        manifests.append(found[0])
    return manifests


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def read_manifest(path: Path) -> Iterator[tuple[int, Utterance]]:
    """Each utterance with its line number."""
    if path.is_dir():
        file, rows = kaldi.listing(path), kaldi.read_rows(path)
    else:
        file, rows = path, _array_rows(path) if first_character(path) == "[" else _line_rows(path)
    for number, row in rows:
        try:
            yield number, _utterance(row)
        except ValueError as error:
            raise UserError(f"{file}, line {number}: {error}") from None


def _line_rows(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path):
        _limit_nesting(line, path, number)
        try:
            yield number, _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {number}: not valid JSON at column {error.colno}: {error.msg}\n"
                "  Each line must hold one whole object."
            ) from None


def _array_rows(path: Path) -> Iterator[tuple[int, Any]]:
    text = read_text(path)
    _limit_nesting(text, path, 1)
    try:
        rows = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    # The text is valid, so a second walk can find each element's line without checking anything.
    number, counted, position = 1, 0, text.index("[")
    for row in rows:
        start = _skip_space(text, position + 1)
        number, counted = number + text.count("\n", counted, start), start
        position = _skip_space(text, _DECODER.raw_decode(text, start)[1])
        yield number, row


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _limit_nesting(text: str, path: Path, number: int) -> None:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    depth = 0
    for bracket in re.finditer(r"[\[\]{}]", _STRING.sub("", text)):
        depth += 1 if bracket.group() in "[{" else -1
        if depth > MAX_NESTING:
            raise UserError(f"{path}, line {number}: nested deeper than the limit of {MAX_NESTING}")


def _utterance(row: Any) -> Utterance:
    if not isinstance(row, dict):
        raise ValueError('expected an object such as {"source": "a.wav", "target": "text"}')
    source, target = _text(row, "source").strip(), _text(row, "target").replace("\xa0", " ")
    if source.endswith("|"):
        raise ValueError(f"{row.get('key', 'source')} is a command, and commands are never run: {source[:200]}")
    # FunASR's rule, on which the AISHELL recipes rely.
    if "aishell" in source and row.get("text_language") != "en":
        target = target.replace(" ", "")
    start, end = _number(row, "start") or 0.0, _number(row, "end")
    if end is not None and end <= start:
        raise ValueError(f"end ({end}) must be later than start ({start})")
    frames = _number(row, "source_len")
    if start or end is not None:  # a length beside a span may be the whole recording's
        frames = None if end is None else (end - start) * 100 + 1e-6
    tokens = _number(row, "target_len")
    if tokens is None:
        tokens = len(target.split()) if " " in target else len(target)
    key = Path(source).stem if row.get("key") is None else _text(row, "key")
    tags = {name: _text(row, name) for name in _TAGS if row.get(name) is not None}
    return Utterance(key, source, target, int(frames or 0) or None, int(tokens), start, end, tags)


def _text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    if isinstance(value, str):
        return value
    if name in row:
        raise ValueError(f"{name} must be text, not {json.dumps(value, ensure_ascii=False)[:80]}")
    match = closest(name, (key for key in row if key != f"{name}_len"))
    raise ValueError(f'"{name}" is missing; ' + (f'found "{match}"' if match else f"found {list(row)[:10]}"))


def _number(row: dict[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    try:
        number = float(value) if isinstance(value, str) else math.nan
    except ValueError:
        number = math.nan
    if not 0 <= number <= MAX_LENGTH:
        raise ValueError(f"{name} must be a number from 0 to {MAX_LENGTH:,}, not {str(value)[:80]!r}")
    return number
