"""Compares an index with the audio behind it: is that there, and do the lengths fit it?

Finds times under a doubtful name, such as `t1` and `t2`, by comparing their values with the audio.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

from ds_train.data.bad_data import is_too_many, too_many_error
from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import evenly_spaced
from ds_train.speech.audio.clips import BadUtterance, is_url
from ds_train.speech.audio.decoders import SpanOutside
from ds_train.speech.audio.reading import FRAMES_PER_SECOND, describe, duration
from ds_train.speech.corpus.formats.chats import audio_paths
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.notes import field_of, words_in
from ds_train.speech.corpus.rows import times
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_SAMPLE_SIZE = 200
_SAMPLE_SIZE_FOR_URLS = 20
_MARGIN_FOR_AN_UNLUCKY_SAMPLE = 0.1

# A stated length over the true one. Outside this range it is wrong, and its size may tell the unit that was meant.
_LOWEST_RIGHT_RATIO = 0.4
_HIGHEST_RIGHT_RATIO = 2.5
_RATIO_BY_UNIT = {"seconds": 0.01, "milliseconds": 10, "samples": 160}
_UNIT_TOLERANCE = 3.5  # 160 is for 16 kHz, and other rates should count as samples too
_ROUNDING_FRAMES = 2
_REMEDY = "Correct the lengths, or set dataset_conf.remeasure=true to measure the audio."
_HOW_TIMES_ARE_READ = (
    "Times count seconds, unless the column's name has a unit, as start_ms and start_sample do. "
    "If the audio is already cut, set dataset_conf.columns.start=null."
)

_SHORTEST_SECONDS = 0.25
_TOLERANCE = 0.1  # as a share of the file's length


class WrongLength(BadUtterance):
    """The audio is longer than its batch was planned for."""


def require_planned_length(index: ManifestIndex, row: int, seconds: float) -> None:
    """For audio that has been read. Training on it would break the batch's budget."""
    frames = seconds * FRAMES_PER_SECOND
    planned = int(index.source_len[row])
    if frames <= planned + _ROUNDING_FRAMES:
        return
    if index[row].frames is None:
        index.forget()
        raise WrongLength(f"the audio has grown to {seconds:.2f} s since it was measured; the next start measures it")
    if planned <= _LOWEST_RIGHT_RATIO * frames:
        raise WrongLength(f"source_len is {planned} frames of 10 ms, for {seconds:.2f} s of audio. {_REMEDY}")


def check_sample(index: ManifestIndex, max_bad_fraction: float) -> None:
    """Stops a run that is bound to fail, or to batch by wrong lengths.

    It is not for a user's dataset class, which may cut the audio itself.
    """
    if index.ignored_spans:
        raise UserError(index.ignored_spans)
    rows = evenly_spaced(len(index), _SAMPLE_SIZE)
    if any(is_url(index[row].clip.path) for row in rows):
        rows = evenly_spaced(len(index), _SAMPLE_SIZE_FOR_URLS)
    unreadable = []
    outside = []
    seconds = {}
    for row in rows:
        chat = index[row].chat
        if chat and len(audio_paths(chat)) != 1:  # its length is not one clip's
            continue
        try:
            seconds[row] = duration(index.clip(row), index.options.raw_rate)
        except BadUtterance as error:
            unreadable.append(LeftOut(index.location(row), str(error)))
            if isinstance(error, SpanOutside):
                outside.append(unreadable[-1])

    if len(outside) > max(0.5, max_bad_fraction) * len(rows):
        raise UserError(
            f"{outside[0].location}: {outside[0].reason}, as are {len(outside)} of {len(rows)} sampled spans.\n"
            f"  {_HOW_TIMES_ARE_READ}"
        )
    _refuse_too_many_unreadable(index, unreadable, len(rows), max_bad_fraction)
    refuse_unused_times(index, seconds)
    _check_stated_lengths(index, {row: length for row, length in seconds.items() if length > 0})


def _refuse_too_many_unreadable(
    index: ManifestIndex, unreadable: list[LeftOut], sample_size: int, max_bad_fraction: float
) -> None:
    limit = max_bad_fraction
    count = f"{len(unreadable)} of {sample_size}"
    if sample_size < len(index):
        limit += _MARGIN_FOR_AN_UNLUCKY_SAMPLE
        count += " sampled"
    if is_too_many(len(unreadable), sample_size, limit):
        raise too_many_error(str(index.path), count, unreadable, max_bad_fraction)


def _check_stated_lengths(index: ManifestIndex, seconds: dict[int, float]) -> None:
    wrong = {}
    for row, length in seconds.items():
        ratio = int(index.source_len[row]) / (length * FRAMES_PER_SECOND)
        if index[row].frames is not None and not _LOWEST_RIGHT_RATIO < ratio < _HIGHEST_RIGHT_RATIO:
            wrong[row] = ratio
    if not wrong:
        return

    row = min(wrong)
    is_chat = bool(index[row].chat)
    name = "speech_length" if is_chat else "source_len"
    example = f"{index.location(row)}: {name} is {index.source_len[row]} for {seconds[row]:.2f} s of audio"
    # A quarter is enough: in seconds, a length under one rounds to none, and is then measured rightly.
    # Some chat manifests count the model's subsampled frames, with a budget to match.
    if len(wrong) <= len(seconds) / 4 or is_chat:
        log.warning(f"{example}, and {len(wrong)} of {len(seconds)} sampled lengths are as wrong. {_REMEDY}")
        return
    unit = _guess_unit(statistics.median(wrong.values()))
    raise UserError(f"{example}, so lengths seem to be {unit}.\n  source_len counts 10 ms frames. {_REMEDY}")


def _guess_unit(ratio: float) -> str:
    for unit, expected in _RATIO_BY_UNIT.items():
        if expected / _UNIT_TOLERANCE < ratio < expected * _UNIT_TOLERANCE:
            return f"in {unit}"
    return "made up, or in another unit"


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
