"""Reads the columns that select a part of a recording: the times of a span, and a channel.

A column whose name and values look like one of these is either used or refused, unless `dataset_conf.columns` sets its
role to null. Times and channels inside a row's nested objects become columns with names such as `meta.start`.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from ds_train.speech.corpus.notes import Notes, plain_name
from ds_train.speech.corpus.rows import times
from ds_train.speech.corpus.rows.channels import HOW_TO_MIX, ChannelValues, channel_columns, parse_channel
from ds_train.speech.corpus.rows.times import HOW_TO_IGNORE_TIMES
from ds_train.speech.corpus.rows.utterances import MAX_NUMBER, SPAN_KEYS, error_at, utterance_from
from ds_train.speech.corpus.source import ReadOptions, Utterance

CLIP_ROLES = ("start", "end", "duration", "channel")

# Where a file has several names for one role, these win, in this order.
_FIRST_NAMES = {
    "start": "start start_time begin begin_time start_s start_sec start_seconds offset".split(),
    "end": "end end_time end_s end_sec end_seconds stop".split(),
    "duration": ["duration"],
}
_EMPTY: tuple[Any, ...] = (None, "")
_NOT_STATED = (*_EMPTY, -1, "-1", "-1.0")  # Kaldi writes -1 for the end of the file
_RANK_OF_NESTED = 100  # the row's own times win
_LONGEST_PLAUSIBLE_SECONDS = 1e6  # `from` and `to` may hold telephone numbers

MAX_NESTING_DEPTH = 3  # of the objects in which times and channels are looked for


class _TimeColumn(NamedTuple):
    """A column that may hold a time. `is_certain` is False if its name may also mean something else."""

    name: str
    unit: str
    is_certain: bool


class ClipColumns:
    """Finds the time and channel columns of one header, and applies them to each row's clip.

    `keys` maps each column's name to its key in a row. With `is_funasr_format`, `start` and `end` take precedence over
    `offset` and `duration`; in all other formats it is the reverse. With `needs_both_ends`, as for a table, a header
    with only one end of a span is an error.
    """

    def __init__(
        self,
        keys: Mapping[str, str],
        options: ReadOptions,
        notes: Notes,
        *,
        is_funasr_format: bool = False,
        needs_both_ends: bool = False,
    ) -> None:
        self._keys = keys
        self._options = options
        self._notes = notes
        self._is_funasr_format = is_funasr_format
        self._needs_both_ends = needs_both_ends or options.ignores("end")

        self._is_channel_named = bool(self._named_column("channel"))
        self._channels = []
        if not options.ignores("channel"):
            self._channels = self._named_column("channel") or channel_columns(list(keys))
        self._times: dict[str, list[_TimeColumn]] = {"start": [], "end": [], "duration": []}
        self._counts_samples: dict[tuple[_TimeColumn, ...], bool] = {}  # for each set of columns that gave a span
        self._unusual_times: list[str] = []
        self._whole_spans: list[str] = []
        if not options.ignores("start"):
            self._find_times()

        self.time_keys = [keys[column.name] for columns in self._times.values() for column in columns]
        self._span_keys = SPAN_KEYS.intersection(keys.values())
        self._has_clip_columns = any(
            (self._channels, self.time_keys, self._unusual_times, self._whole_spans, self._span_keys)
        )

    def utterance(self, row: dict[str, Any], path: Path, line: int, *, is_cut: bool = False) -> Utterance:
        """Turn a row into an utterance with the row's span and channel.

        With `is_cut` the times are ignored: the audio is already cut, and they only say where it came from.
        """
        if not self._has_clip_columns:
            return utterance_from(row, path, line, self._options)
        try:
            channel = self._channel(row, line)
            span, counts_samples = ({}, False) if is_cut else self._span(row)
        except ValueError as error:
            raise error_at(path, line, error) from None

        row = dict(row)
        for key in self._span_keys.intersection(row):
            value = row.pop(key)
            if not span:
                row[f"other_{key}"] = value
        utterance = utterance_from(row | span, path, line, self._options)
        if channel is None and not counts_samples:
            return utterance
        clip = structs.replace(utterance.clip, channel=channel)
        return structs.replace(utterance, clip=clip, counts_samples=counts_samples)

    def _named_column(self, role: str) -> list[str]:
        """Return the column that `dataset_conf.columns` names for this role, as a list of one or none."""
        wanted = self._options.columns.get(role)
        return [name for name in self._keys if wanted and plain_name(name) == plain_name(wanted)][:1]

    def _find_times(self) -> None:
        """Find and store the columns for start, end and duration, and the other columns that may hold times."""
        named = {role: self._named_column(role) for role in self._times}
        taken = [*self._channels, *(name for names in named.values() for name in names)]
        free = [name for name in self._keys if name not in taken]
        usual = {name: meaning for name in free if (meaning := times.usual_time_name(name))}
        by_role = self._sort_by_role(usual, has_named_span=bool(named["start"] or named["end"]))

        for role, names in by_role.items():
            if named[role]:
                self._times[role] = [_TimeColumn(name, times.unit_in(name), True) for name in named[role]]
            elif not self._options.ignores(role):
                self._times[role] = [_TimeColumn(name, usual[name].unit, usual[name].is_certain) for name in names]
        if named["duration"] and not named["end"]:
            self._times["end"] = []

        # `from` is a time only beside an end, and `to` only beside a start.
        has_start = bool(self._times["start"])
        has_end = bool(self._times["end"] or self._times["duration"])
        if not (has_start and has_end):
            for role, columns in self._times.items():
                self._times[role] = [column for column in columns if column.is_certain]
        others = [name for name in free if name not in usual]
        self._unusual_times = times.unusual_time_names(others)
        self._whole_spans = list(filter(times.may_hold_a_whole_span, others))

    def _sort_by_role(self, usual: Mapping[str, times.TimeName], *, has_named_span: bool) -> dict[str, list[str]]:
        """Return the columns that could hold the start, the end and the duration, each list with the best first."""
        plain = {plain_name(name): name for name in usual}
        has_onset = any("onset" in name for name in plain)
        has_own_span = (
            has_named_span or has_onset or (self._is_funasr_format and not {"start", "end"}.isdisjoint(usual))
        )
        if {"offset", "duration"} <= plain.keys() and not has_own_span:
            return {"start": [plain["offset"]], "end": [], "duration": [plain["duration"]]}

        by_role: dict[str, list[str]] = {role: [] for role in self._times}
        for name, meaning in usual.items():
            role = meaning.role
            if role == "offset":
                role = "end" if has_onset else "start"
            by_role[role].append(name)
        for role, names in by_role.items():
            first = ["start", "offset"] if self._is_funasr_format and role == "start" else _FIRST_NAMES[role]
            names.sort(key=lambda name, first=first: _rank(name, usual[name], first))  # type: ignore[misc]
        return by_role

    def _span(self, row: Mapping[str, Any]) -> tuple[dict[str, float], bool]:
        """Return a dict of the row's start, end or duration, and whether these count samples instead of seconds.

        The dict is empty if the row has no times. Raise `ValueError` for times that are invalid or ambiguous.
        """
        span: dict[str, float] = {}
        used: tuple[_TimeColumn, ...] = ()
        for role, columns in self._times.items():
            is_needed = role != "duration" or ("start" in span and "end" not in span)
            if columns and is_needed and (found := self._best_time(row, role)):
                used += (found[0],)
                span[role] = found[1]
        if not span:
            self._refuse_unusual_times(row)
            return span, False
        self._refuse_empty_end(row, span)
        if used not in self._counts_samples:
            self._counts_samples[used] = self._register_span_columns(dict(zip(span, used, strict=True)))
        return span, self._counts_samples[used]

    def _register_span_columns(self, used: Mapping[str, _TimeColumn]) -> bool:
        """Record which columns gave a span's times, and return whether they count samples.

        Raise `ValueError` if their unit is unclear, or if the column of a required end is missing.
        """
        if self._needs_both_ends:
            self._require_both_ends()
        units = {column.unit for column in used.values()}
        if times.FRAMES in units or (times.SAMPLES in units and len(units) > 1):
            names = " and ".join(column.name for column in used.values())
            advice = f"Give seconds, milliseconds or samples. {HOW_TO_IGNORE_TIMES}"
            raise ValueError(f"the unit of {names} is not clear. {advice}")
        self._notes.columns |= {column.name: role for role, column in used.items()}
        if "start" in used and self._is_fingerprinted(used["start"].name):
            self._notes.fingerprints_starts = True
        return times.SAMPLES in units

    def _best_time(self, row: Mapping[str, Any], role: str) -> tuple[_TimeColumn, float] | None:
        """Return the best column for the row's start, end or duration (`role`), with its time, or None.

        Raise `ValueError` if two equally good columns disagree.
        """
        found = None
        for column in self._times[role]:
            time = self._time(row, column)
            if time is None:
                continue
            if not found and plain_name(column.name) in _FIRST_NAMES[role]:
                return column, time
            found = found or (column, time)
            best, its_time = found
            is_as_good = (best.unit, best.is_certain) == (column.unit, column.is_certain)
            if is_as_good and not math.isclose(its_time, time, abs_tol=0.01):
                raise ValueError(
                    f"the columns {best.name} and {column.name} could each hold the {role} of a span. "
                    f"Choose with dataset_conf.columns.{role}."
                )
        return found

    def _time(self, row: Mapping[str, Any], column: _TimeColumn) -> float | None:
        """Return the row's time in this column, or None if the cell is empty or the column does not hold times.

        Raise `ValueError` if the time is out of range, or if only some rows hold times.
        """
        value = row.get(self._keys[column.name])
        if value in _NOT_STATED:
            return None
        time = times.parse_time(value, column.unit)
        if not column.is_certain:
            is_time = 0 <= time < _LONGEST_PLAUSIBLE_SECONDS
        elif time < _LONGEST_PLAUSIBLE_SECONDS:
            is_time = True
        else:  # a list holds the times of words
            is_time = not (isinstance(value, list | dict | bool) or times.is_date(value, column.unit))
        if self._notes.verdicts.setdefault(column.name, is_time) != is_time:
            raise ValueError(
                f"the column {column.name} holds times in some rows only, and here {str(value)[:80]!r}. "
                f"{HOW_TO_IGNORE_TIMES}"
            )
        if not is_time:
            return None
        if not 0 <= time <= MAX_NUMBER:
            raise ValueError(
                f"{column.name} must be a number from 0 to {MAX_NUMBER:,} or a time such as 00:01:02.500, "
                f"not {str(value)[:80]!r}. {HOW_TO_IGNORE_TIMES}"
            )
        return time

    def _refuse_empty_end(self, row: Mapping[str, Any], span: Mapping[str, float]) -> None:
        """Raise `ValueError` if the row has an end and an empty start cell, or a start above 0 and an empty end cell.

        A duration can replace the end. An empty cell could mean the edge of the file, but could also be a lost value.
        """
        if "start" not in span and "end" in span:
            role, other, edge, empty = "start", "end", "0 for the start", _NOT_STATED
        elif span.get("start") and len(span) == 1:
            role, other, edge, empty = "end", "start", "-1 for the end", _EMPTY
        else:
            return
        columns = self._times[role]
        if columns and all(row.get(self._keys[column.name]) in empty for column in columns):
            raise ValueError(
                f"{columns[0].name} is empty, and the row has the {other} of a span. "
                f"Fill it in, or write {edge} of the file. {HOW_TO_IGNORE_TIMES}"
            )

    def _require_both_ends(self) -> None:
        """Raise `ValueError` unless there is a start column and an end or duration column.

        If the other end had a name that is not recognised, the wrong audio would be read.
        """
        missing = "start"
        if self._times["start"]:
            missing = "" if self._times["end"] or self._times["duration"] else "end"
        if missing:
            raise ValueError(
                f"found no column for the {missing} of a span. Name it with dataset_conf.columns.{missing}. "
                f"{HOW_TO_IGNORE_TIMES}"
            )

    def _refuse_unusual_times(self, row: Mapping[str, Any]) -> None:
        """Raise `ValueError` if the row seems to have a span in columns that are not read, such as `vad_start`."""
        values = [row.get(self._keys[name]) for name in self._unusual_times]
        if values and all(times.is_number_or_time(value) and not times.is_date(value) for value in values):
            raise ValueError(
                f"{' and '.join(self._unusual_times)} may be the times of a span. If so, name the columns with "
                f"++dataset_conf.columns='{{start: START, end: END}}'. {HOW_TO_IGNORE_TIMES}"
            )
        for name in self._whole_spans:
            if times.is_whole_span(row.get(self._keys[name])):
                raise ValueError(
                    f"{name} seems to hold both ends of a span. Write them as two columns, start and end. "
                    f"{HOW_TO_IGNORE_TIMES}"
                )

    def _is_fingerprinted(self, start_column: str) -> bool:
        """Return whether the start times in this column go into the fingerprint that depends on the rows' order.

        False for a column with a standard name such as `start`, or one named in `dataset_conf.columns`: earlier
        releases read those without hashing their starts, and stored fingerprints must stay valid.
        """
        if self._named_column("start"):
            return False
        if self._is_funasr_format:
            return start_column not in ("start", "offset")
        return plain_name(start_column) not in _FIRST_NAMES["start"]

    def _channel(self, row: Mapping[str, Any], line: int) -> int | None:
        """Return the row's audio channel, or None to mix all, and record the values seen.

        A column's first value decides whether it is read as channels. The index checks all its values later.
        """
        for name in self._channels:
            value = row.get(self._keys[name])
            if value is None or value == "":
                continue
            try:
                channel = parse_channel(value)
            except ValueError as error:
                if isinstance(value, list) or self._is_channel_named:
                    raise ValueError(f"{name}: {error}. {HOW_TO_MIX}") from None
                self._note_channel(name, value, line, is_channel=False)  # it may name a YouTube channel
                continue
            if channel is not None and self._note_channel(name, value, line, is_channel=True):
                self._notes.columns[name] = "channel"
                return channel
        return None

    def _note_channel(self, name: str, value: Any, line: int, *, is_channel: bool) -> bool:
        """Record a value of a possible channel column, and return whether that column is read as channels."""
        if self._is_channel_named:
            return True
        if name not in self._notes.channel_values:
            self._notes.channel_values[name] = ChannelValues()
        self._notes.channel_values[name].add(value, line, is_channel=is_channel)
        return self._notes.verdicts.setdefault(name, is_channel)


def _rank(name: str, meaning: times.TimeName, first_names: list[str]) -> int:
    """Return the sort key of a time column: lowest for `first_names`, then by unit, and highest if nested."""
    if plain_name(name) in first_names:
        return first_names.index(plain_name(name)) - len(first_names)
    return meaning.rank + _RANK_OF_NESTED * times.is_nested(name)


def with_nested_columns(row: dict[str, Any], audio_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the row with the times and channels of its nested objects added as keys such as `meta.start`.

    `audio_names` are the normalized names that the audio's key may have.
    """
    if dict not in map(type, row.values()):
        return row
    added: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            added.update(_columns_in(value, prefix_of(name, audio_names), 1))
    return row | {name: value for name, value in added.items() if name not in row}


def prefix_of(name: str, audio_names: Collection[str]) -> str:
    """Return the prefix for the columns nested under a key: `audio.` for the audio's key, and otherwise `NAME.`."""
    return "audio." if plain_name(name) in audio_names else f"{name}."


@lru_cache(maxsize=1024)
def time_and_channel_keys(keys: tuple[str, ...]) -> list[str]:
    """Return the keys that are named like a time or a channel."""
    names = list(keys)
    found = {*channel_columns(names), *times.unusual_time_names(names), *filter(times.usual_time_name, names)}
    found.update(name for span in times.possible_spans(names) for name in (span.start, span.other))
    return [key for key in keys if key in found]


def _columns_in(values: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each time or channel in an object and in its nested objects."""
    wanted = time_and_channel_keys(tuple(values))
    for key, value in values.items():
        if isinstance(value, dict) and depth < MAX_NESTING_DEPTH:
            yield from _columns_in(value, f"{prefix}{key}.", depth + 1)
        elif key in wanted and not isinstance(value, dict | list):
            yield prefix + key, value
        elif key in wanted and isinstance(value, list) and len(value) == 1 and channel_columns([key]):
            yield prefix + key, value[0]
