"""Finds times under a doubtful name, such as `t1` and `t2`, by comparing their values with the audio."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

from ds_train.errors import UserError
from ds_train.speech.audio import describe
from ds_train.speech.index import ManifestIndex
from ds_train.speech.sources import times
from ds_train.speech.sources.notes import field_of, words_in

_SHORTEST_SECONDS = 0.25
_TOLERANCE = 0.1  # as a share of the file's length


def refuse_unused_times(index: ManifestIndex, seconds: Mapping[int, float]) -> None:
    """Refuse two unused columns that mark a part of the file in most rows. `seconds` has the sampled rows' lengths."""
    if index.options.ignores("start"):
        return
    stated: Counter[times.PossibleSpan] = Counter()
    first_rows: dict[times.PossibleSpan, int] = {}
    parts: Counter[times.PossibleSpan] = Counter()
    for row, length in seconds.items():
        clip = index.clip(row)
        if clip.start or clip.end is not None or clip.size is not None:  # audio in an archive is already cut
            continue
        fields = index.fields(row)
        unused = [name for name, role in index.columns_of(row).items() if role not in ("start", "end")]
        values = {name: value for name in unused if (value := field_of(fields, name))}
        for span in _candidates(values):
            stated[span] += 1
            if _marks_a_part(span, values, length, describe(clip, index.options.raw_rate).rate):
                parts[span] += 1
                first_rows.setdefault(span, row)

    for span, count in parts.items():
        if count > stated[span] / 2:
            role = "duration" if span.has_duration else "end"
            raise UserError(
                f"{index.location(first_rows[span])}: {span.start} and {span.other} may be the times of a span, "
                "since they fit inside the audio.\n"
                f"  If so, set ++dataset_conf.columns='{{start: {span.start}, {role}: {span.other}}}'. They count "
                "seconds, unless their names end in a unit such as _ms or _sample.\n"
                "  If each text is of the whole file, set dataset_conf.columns.start=null."
            )


def _candidates(values: Mapping[str, str]) -> list[times.PossibleSpan]:
    """List the pairs with telling names, and those that hold times such as 00:00:01.000 under any name."""
    timed = [name for name, value in values.items() if times.is_number_or_time(value)]
    clocks = [times.PossibleSpan(*pair) for pair in pairwise(name for name in timed if times.is_clock(values[name]))]
    return list(dict.fromkeys(_by_name(tuple(timed)) + clocks))


@lru_cache(maxsize=64)
def _by_name(columns: tuple[str, ...]) -> list[times.PossibleSpan]:
    return times.possible_spans(list(columns))


def _marks_a_part(span: times.PossibleSpan, values: Mapping[str, str], seconds: float, rate: int) -> bool:
    """Times that are as far apart as the file is long only tell where it was cut from."""
    readings = list(_readings(span, values, rate))
    if any(math.isclose(length, seconds, rel_tol=_TOLERANCE) for _, length in readings):
        return False
    limit = seconds * (1 + _TOLERANCE)
    return any(start >= 0 and length >= _SHORTEST_SECONDS and start + length <= limit for start, length in readings)


def _readings(span: times.PossibleSpan, values: Mapping[str, str], rate: int) -> Iterator[tuple[float, float]]:
    """Yield the start and the length in seconds, for each unit that the numbers may have."""
    start, other = (times.parse_time(values[name].replace(",", ".")) for name in (span.start, span.other))
    length = other if span.has_duration else other - start
    per_second = [1, 1000, rate]
    if times.is_clock(values[span.start]):
        per_second = [1]
    elif not times.INDEX_WORDS.isdisjoint(words_in(span.start)):
        per_second = [1000, rate]
    for unit in per_second:
        yield start / unit, length / unit
