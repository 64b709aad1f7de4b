"""How corpora name a channel: the names of the column, and its values."""

import re
from typing import Any

from ds_train.speech.sources.notes import words_in

_USUAL_NAME = re.compile("(?:audio)?(?:channel|chan|ch|声道)(?:id|index|idx|no|nr|number|selector)?")
_WORDS_OF_A_COUNT = frozenset("n num nb count total layout".split())
_LETTERS = {letter: number for number, letter in enumerate("abcdefgh")} | {"l": 0, "left": 0, "r": 1, "right": 1}
_PREFIX = re.compile(r"^(?:channel|chan|ch)[ _-]?")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0*)?")
_WORDS_FOR_ALL = frozenset("mono stereo mix mixed both all average mean none null nan na n/a".split())
_MOST_CHANNELS = 64


def channel_columns(columns: list[str]) -> list[str]:
    """Find the columns that are named like a channel, with the usual names first."""
    usual = []
    others = []
    for column in columns:
        words = words_in(column)
        if _USUAL_NAME.fullmatch("".join(words)):
            usual.append(column)
        elif words == ["side"] or ("channel" in words and _WORDS_OF_A_COUNT.isdisjoint(words)):
            others.append(column)
    return usual + others


def parse_channel(value: Any) -> int | None:
    """Return a channel counted from 0, or None where the value chooses none. Raise `ValueError` for other values."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list):
        if value == list(range(len(value))):
            return None
        raise ValueError(f"{str(value)[:80]} is not one channel")
    text = _PREFIX.sub("", str(value).strip().lower())
    if text in _LETTERS:
        return _LETTERS[text]
    if text in _WORDS_FOR_ALL:
        return None
    number = _WHOLE_NUMBER.fullmatch(text)
    if number is None:
        raise ValueError(f"{str(value)[:80]!r} is not a channel. Count channels from 0, or write A and B")
    # A larger number is the id of a broadcaster or the like.
    return int(number[1]) if 0 <= int(number[1]) < _MOST_CHANNELS else None
