"""Recognises the columns that hold times, by their names, and parses their units and values."""

import datetime
import math
import re
from typing import Any, NamedTuple

from ds_train.speech.corpus.notes import words_in

HOW_TO_IGNORE_TIMES = "If the audio is already cut, set dataset_conf.columns.start=null."

SAMPLES = "samples"
FRAMES = "frames"
# The spellings of each unit, with the best unit first.
_UNITS = {
    "s": "s sec secs second seconds ssmsec hhmmss hhmmssms 秒",
    "ms": "ms msec msecs milli millis millisecond milliseconds 毫秒",
    "cs": "cs centiseconds",
    "us": "us usec micros microseconds",
    "ns": "ns nanos nanoseconds",
    "min": "min mins minute minutes",
    SAMPLES: "sample samples samp",
    FRAMES: "frame frames",
}
_PER_SECOND = {"s": 1, "ms": 1e3, "cs": 1e2, "us": 1e6, "ns": 1e9, "min": 1 / 60}
_UNIT_BY_SPELLING = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings.split()}

_ROLES = {
    "start": "start begin beg onset from stime btime tmin xmin minimumtime mintime timemin t0 开始 起始",
    "end": "end stop finish to until till etime tmax xmax maximumtime maxtime timemax t1 结束 终止",
    "offset": "offset",
    "duration": "duration dur length 时长",
}
_ROLE_BY_WORD = {word: role for role, words in _ROLES.items() for word in words.split()}
_WORDS_WITH_OTHER_MEANINGS = frozenset("from to until till t0 t1 length".split())
_UNIT = "|".join(_UNIT_BY_SPELLING)
_TIME = "timestamp|timecode|time|ts|t|offset|position|pos|point|at|时间"
_USUAL_NAME = re.compile(
    rf"(?:segment|seg|utterance|utt|audio|clip|speech|cut|span|chunk|turn)?(?P<first_unit>{_UNIT})??(?:{_TIME})??"
    rf"(?P<word>{'|'.join(_ROLE_BY_WORD)})(?:{_TIME})??(?:in)?(?P<unit>{_UNIT})?"
)
_ENDS_OF_A_SPAN = {"start": "start", "begin": "start", "onset": "start", "end": "end", "stop": "end", "offset": "end"}
_NOT_OF_TIME = frozenset(
    "char chars character byte bytes token tokens word words text page line row col id date year day "
    # Quantities that are measured at each end of an utterance, as in `start_CER`.
    "cer wer silence sil pause gap pad padding margin fade score conf confidence prob logprob energy snr rms db noise "
    "volume pitch f0 loss error ratio rate".split()
)
INDEX_WORDS = frozenset(["idx", "index"])  # these may count characters or samples
_WORDS_AFTER_AN_END = re.compile(rf"(?:{_TIME}|{_UNIT}|in|of|speech|segment|utterance)*")
# Words that make a span only as a pair, and only if the values fit the audio.
_PAIRS_OF_WORDS = [
    pair.split("/")
    for pair in (
        "start/end start/stop begin/end beg/end onset/offset from/to started/ended first/last in/out tcin/tcout "
        "inpoint/outpoint st/et st/ed st/en st/end bg/ed s/e b/e ts/te t0/t1 t1/t2 time1/time2 von/bis anfang/ende "
        "debut/fin début/fin inicio/fin"
    ).split()
]
_NAME_OF_A_MOMENT = re.compile(rf"(?:{_TIME}|st|in|tcin|tc|seek)(?:{_UNIT})?")
_NAMES_OF_A_WHOLE_SPAN = re.compile(
    rf"(?:times?|timestamps?|timecodes?|(?:time)?(?:span|range)|segment|interval)({_UNIT})?"
)

_CLOCK = re.compile(r"(?:0 days? )?(?:(\d{1,4}):)?(\d{1,6}):([0-5]?\d(?:[.,]\d+)?)")
_WITH_A_UNIT = re.compile(rf"(\d+(?:\.\d+)?) ?({_UNIT})")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d\b")
_RANGE = re.compile(r"[\[(]?\s*\d[\d:.]*\s*(?:-+>?|–|,)\s*\d[\d:.]*\s*[\])]?")
_UNIX_TIMES = ((9e8, 4e9), (9e11, 4e12))  # in seconds and in milliseconds


class TimeName(NamedTuple):
    """The role and the unit that a column's name implies."""

    role: str  # "start", "end", "offset" or "duration"
    unit: str
    is_certain: bool  # False for a name such as `from`, which may also hold a language or a caller

    @property
    def rank(self) -> int:
        """The order of preference among columns with the same role. The lowest is used."""
        return list(_UNITS).index(self.unit) + len(_UNITS) * (not self.is_certain)


def usual_time_name(column: str) -> TimeName | None:
    """Return the role and the unit that a column name implies, or None if it is not a usual name for a time.

    Examples are `start_ms`, `StartTime`, `Begin Time (s)` and `tmin`.
    """
    words = words_in(column)
    match = _USUAL_NAME.fullmatch("".join(words))
    if match is None:
        return None
    unit = _UNIT_BY_SPELLING.get(match["unit"] or match["first_unit"], "s")
    may_be_another_word = len(words) == 1 and (match["word"] in _WORDS_WITH_OTHER_MEANINGS or match["first_unit"])
    return TimeName(_ROLE_BY_WORD[match["word"]], unit, is_certain=not may_be_another_word)


def unit_in(column: str) -> str:
    """Return the unit of time that a column's name states, such as "ms" or "samples". The default is "s"."""
    if usual := usual_time_name(column):
        return usual.unit
    return _UNIT_BY_SPELLING.get("".join(words_in(column)[-1:]), "s")


def unusual_time_names(columns: list[str]) -> list[str]:
    """Return the columns, such as `vad_start` and `vad_end`, that suggest a span but may not be the utterance's."""
    ends = {}
    for column in columns:
        words = words_in(column)
        found = min(_ENDS_OF_A_SPAN.keys() & words, default=None)
        if found is None or is_nested(column) or not (_NOT_OF_TIME | INDEX_WORDS).isdisjoint(words):
            continue
        if _WORDS_AFTER_AN_END.fullmatch("".join(words[words.index(found) + 1 :])):
            ends[column] = _ENDS_OF_A_SPAN[found]
    if len(set(ends.values())) == 2:
        return list(ends)
    return [column for column in ends if not {"time", *_UNIT_BY_SPELLING}.isdisjoint(words_in(column))]


class PossibleSpan(NamedTuple):
    """Two columns whose names alone do not show whether they hold a span."""

    start: str
    other: str
    has_duration: bool = False  # `other` is the span's length, and not its end


def possible_spans(columns: list[str]) -> list[PossibleSpan]:
    """Return the pairs of columns whose names suggest the times of a span.

    Examples are `tc_in` and `tc_out`, `t1` and `t2`, or `timestamp` and `duration`.
    """
    by_words = {tuple(words_in(name)): name for name in columns if _NOT_OF_TIME.isdisjoint(words_in(name))}
    durations = [name for name in by_words.values() if _is_duration(name.rpartition(".")[2])]
    spans = []
    for words, name in by_words.items():
        for first, second in _PAIRS_OF_WORDS:
            if first in words and (end := by_words.get(tuple(second if word == first else word for word in words))):
                spans.append(PossibleSpan(name, end))
        parent, _, own = name.rpartition(".")
        usual = usual_time_name(own)
        if (usual and usual.role in ("start", "offset")) or _NAME_OF_A_MOMENT.fullmatch("".join(words_in(own))):
            spans += [
                PossibleSpan(name, other, True) for other in durations if other.rpartition(".")[0] in (parent, "")
            ]
    return spans


def _is_duration(column: str) -> bool:
    """Return whether a column's name clearly means a duration."""
    usual = usual_time_name(column)
    return usual is not None and usual.role == "duration" and usual.is_certain


def names_of_ends(columns: list[str]) -> list[str]:
    """Return every column whose name suggests the start or the end of a span, or both."""
    found = set(unusual_time_names(columns))
    for span in possible_spans(columns):
        found |= set() if span.has_duration else {span.start, span.other}
    for column in columns:
        usual = usual_time_name(column.rpartition(".")[2])
        if (usual and usual.is_certain and usual.role != "duration") or may_hold_a_whole_span(column):
            found.add(column)
    return [column for column in columns if column in found]


def is_nested(column: str) -> bool:
    """Return whether a column's name is a key inside an object, such as `meta.start`."""
    return bool(re.search(r"\w\.\w", column))


def is_clock(value: str) -> bool:
    """Return whether a value is written like a clock time, such as `01:02` or `00:01:02.500`."""
    return bool(_CLOCK.fullmatch(value))


def may_hold_a_whole_span(column: str) -> bool:
    """Return whether a name, such as `timestamps` or `segment`, suggests both ends of a span in one value."""
    return bool(_NAMES_OF_A_WHOLE_SPAN.fullmatch("".join(words_in(column))))


def is_whole_span(value: Any) -> bool:
    """Return whether one value looks like a span: `[1.5, 3]`, `0:01-0:05`, or a dict with a key for a time."""
    if isinstance(value, dict):
        return any(map(usual_time_name, value))
    if isinstance(value, list):
        return len(value) == 2 and all(map(is_number_or_time, value))
    return isinstance(value, str) and bool(_RANGE.fullmatch(value))


def parse_time(value: Any, unit: str = "s") -> float:
    """Convert a value in `unit` to seconds, or to NaN if it is not a time.

    A count of samples or frames is returned unchanged. `00:01:02.500` and `250ms` state their own unit.
    """
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value) / _PER_SECOND.get(unit, 1)
    except (ValueError, TypeError, OverflowError):
        pass
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, str | datetime.time) and unit in _PER_SECOND:
        text = str(value).strip()
        if clock := _CLOCK.fullmatch(text):
            seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
            return round(seconds, 9)
        if stated := _WITH_A_UNIT.fullmatch(text):
            return float(stated[1]) / _PER_SECOND.get(_UNIT_BY_SPELLING[stated[2]], math.nan)
    return math.nan


def is_number_or_time(value: Any) -> bool:
    """Return whether a value is a finite number or a time. A decimal comma is accepted."""
    if isinstance(value, str):
        value = value.replace(",", ".")
    return math.isfinite(parse_time(value))


def is_date(value: Any, unit: str = "s") -> bool:
    """Return whether a value is a calendar date or a Unix time, and so not a position in a recording."""
    if isinstance(value, datetime.date) or (isinstance(value, str) and _DATE.match(value)):
        return True
    number = parse_time(value)
    return unit in ("s", "ms") and any(low < number < high for low, high in _UNIX_TIMES)
