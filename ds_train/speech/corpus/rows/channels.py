"""Recognises the columns that hold an audio channel, by their names and by their values."""

import re
from typing import Any

from ds_train.speech.corpus.notes import words_in

HOW_TO_MIX = "To mix all channels, set dataset_conf.columns.channel=null."

_USUAL_NAME = re.compile("(?:audio)?(?:channel|chan|ch|声道)(?:id|index|idx|no|nr|number|selector)?")
_WORDS_OF_A_COUNT = frozenset("n num nb count total layout".split())
# As in `tv_channel`, `channel_country` and `is_dual_channel`.
_WORDS_OF_ANOTHER_MEANING = frozenset(
    "tv television youtube yt twitch telegram broadcast broadcaster news sales marketing country region language lang "
    "title url owner category subscribers followers views rank is has single dual multi snr quality score".split()
)
_COUNT_OR_CHANNEL = re.compile("(?:audio)?(?:channel|chan|ch)(?:num|nb)")
_LAST_WORDS_OF_A_LABEL = frozenset("channel side name label role type speaker id".split())
_LETTERS = {letter: number for number, letter in enumerate("abcdefgh")}
_LETTERS |= dict.fromkeys(["l", "left", "fl", "frontleft", "左", "左声道"], 0)
_LETTERS |= dict.fromkeys(["r", "right", "fr", "frontright", "右", "右声道"], 1)
_PREFIX = re.compile(r"^(?:channel|chan|ch)[ _-]?")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0*)?")
_WORDS_FOR_ALL = frozenset("mono stereo mix mixed both all average mean none null nan na n/a".split())
_MAX_CHANNELS = 64
_MAX_VALUES = 200
_AMBIGUOUS_CODES = frozenset(["fl", "fr"])  # also Florida and France
_SURROUND_SPEAKERS = frozenset("fc bl br bc sl sr rl rr lf rf ls rs".split())  # of surround sound
_CLEAR_VALUES = frozenset("0 left right frontleft frontright 左 右 左声道 右声道".split())
_CLEAR_PAIRS = ({"a", "b"}, {"l", "r"}, _AMBIGUOUS_CODES)


class ChannelValues:
    """The distinct values of a column that is named like a channel, each with the line where it first appears.

    Only all values together show whether `FR` means the front right speaker or France.
    """

    def __init__(self) -> None:
        self.channels: dict[str, int] = {}
        self.others: dict[str, int] = {}

    def add(self, value: Any, line: int, *, is_channel: bool) -> None:
        """Record a value and its first line, under `channels` if it looks like a channel, or else under `others`."""
        values = self.channels if is_channel else self.others
        if len(values) < _MAX_VALUES:
            values.setdefault(str(value[0] if isinstance(value, list) else value)[:80], line)

    @property
    def are_clear(self) -> bool:
        """Whether some of the column's values can only mean audio channels, such as 0, `left`, or both A and B."""
        spellings = self._normalized_channels()
        return bool(spellings & _CLEAR_VALUES) or any(pair <= spellings for pair in _CLEAR_PAIRS)

    @property
    def is_one_ambiguous_code(self) -> bool:
        """Whether the only value that looks like a channel is `FR` or `FL`, which may also be a place."""
        spellings = self._normalized_channels()
        return len(spellings) == 1 and spellings <= _AMBIGUOUS_CODES

    @property
    def are_names(self) -> bool:
        """Whether the values are names, such as countries, of which a few look like channels by chance."""
        codes = {value.lower() for value in self.others if re.fullmatch("[A-Za-z]{2}", value)}
        if self.is_one_ambiguous_code and codes - _SURROUND_SPEAKERS:
            return True
        names = {value.lower() for value in self.others} - _SURROUND_SPEAKERS
        return not self.are_clear and len(names) > len(self.channels)

    def _normalized_channels(self) -> set[str]:
        """Return the values that look like channels, normalized: `Channel_A` becomes `a`, and `0.0` becomes `0`."""
        texts = (_PREFIX.sub("", value.strip().lower()) for value in self.channels)
        return {re.sub(r"[ _-]|channel|\.0*$", "", text) for text in texts}


def channel_columns(columns: list[str]) -> list[str]:
    """Return the columns that are named like a channel, with the usual names first."""
    usual = []
    others = []
    for column in columns:
        words = words_in(column)
        if not _WORDS_OF_ANOTHER_MEANING.isdisjoint(words):
            continue
        if _USUAL_NAME.fullmatch("".join(words)):
            usual.append(column)
        elif words == ["side"] or ("channel" in words and _WORDS_OF_A_COUNT.isdisjoint(words)):
            others.append(column)
    return usual + others


def may_count_channels(column: str) -> bool:
    """Return whether a column's name is like `channel_num`, which may hold a channel or the number of channels."""
    return bool(_COUNT_OR_CHANNEL.fullmatch("".join(words_in(column))))


def columns_that_label_a_channel(columns: list[str]) -> list[str]:
    """Return the columns whose names say which channel a row is, such as `channel_name` but not `channel_snr`."""
    labels = [column for column in columns if may_count_channels(column)]
    for column in channel_columns(columns):
        words = words_in(column)
        if _USUAL_NAME.fullmatch("".join(words)) or words[-1] in _LAST_WORDS_OF_A_LABEL:
            labels.append(column)
    return labels


def parse_channel(value: Any) -> int | None:
    """Parse a value such as 1, "B" or "left" into a channel counted from 0.

    Return None for a value that selects no single channel: "mono", `[0, 1]`, or a whole number outside 0 to 63.
    Raise `ValueError` for any other value.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list):
        if value == list(range(len(value))):
            return None
        raise ValueError(f"{str(value)[:80]} is not one channel")
    text = _PREFIX.sub("", str(value).strip().lower())
    if (name := re.sub("[ _-]|channel", "", text)) in _LETTERS:
        return _LETTERS[name]
    if text in _WORDS_FOR_ALL:
        return None
    number = _WHOLE_NUMBER.fullmatch(text)
    if number is None:
        raise ValueError(f"{str(value)[:80]!r} is not a channel. Count channels from 0, or write A and B")
    # A larger number is the id of a broadcaster or the like.
    return int(number[1]) if 0 <= int(number[1]) < _MAX_CHANNELS else None
