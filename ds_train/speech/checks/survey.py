"""Checks an index against its audio: the files must be readable, and the stated lengths and times must fit them.

It also finds times under ambiguous column names, such as `t1` and `t2`, by comparing their values with the audio.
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

# The stated length divided by the true one. Outside this range the length is wrong, and the ratio may show its unit.
_LOWEST_RIGHT_RATIO = 0.4
_HIGHEST_RIGHT_RATIO = 2.5
_RATIO_BY_UNIT = {"seconds": 0.01, "milliseconds": 10, "samples": 160}
_UNIT_TOLERANCE = 3.5  # 160 is for 16 kHz, and other rates should count as samples too
_ROUNDING_FRAMES = 2
_HOW_TO_FIX_LENGTHS = "Correct the lengths, or set dataset_conf.remeasure=true to measure the audio."
_HOW_TIMES_ARE_READ = (
    "Times count seconds, unless the column's name has a unit, as start_ms and start_sample do. "
    f"{times.HOW_TO_IGNORE_TIMES}"
)

_SHORTEST_SPAN_SECONDS = 0.25
_SPAN_TOLERANCE = 0.1  # as a fraction of the file's length


class WrongLength(BadUtterance):
    """The audio is longer than its batch was planned for."""


def require_planned_length(index: ManifestIndex, row: int, seconds: float) -> None:
    """Raise `WrongLength` if audio of `seconds` is too long for the length that its batch was planned with.

    Audio may be up to 2.5 times as long as the manifest states. If the length was measured instead, any growth beyond
    rounding raises, and deletes the cached index so that the next start measures again.
    """
    frames = seconds * FRAMES_PER_SECOND
    planned = int(index.source_len[row])
    if frames <= planned + _ROUNDING_FRAMES:
        return
    if index[row].frames is None:
        index.forget()
        raise WrongLength(f"the audio has grown to {seconds:.2f} s since it was measured; the next start measures it")
    if planned <= _LOWEST_RIGHT_RATIO * frames:
        raise WrongLength(
            f"source_len is {planned} frames of 10 ms, for {seconds:.2f} s of audio. {_HOW_TO_FIX_LENGTHS}"
        )


def check_sample(index: ManifestIndex, max_bad_fraction: float | None) -> None:
    """Open a sample of the audio, and raise a UserError if the run would fail or would use wrong lengths or times.

    With no `max_bad_fraction`, any number of files may be unreadable. Do not call it for a user's dataset class, which
    may cut the audio itself.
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
        if chat and len(audio_paths(chat)) != 1:  # the chat's length is not the length of one clip
            continue
        try:
            seconds[row] = duration(index.clip(row), index.options.raw_rate)
        except BadUtterance as error:
            unreadable.append(LeftOut(index.location(row), str(error)))
            if isinstance(error, SpanOutside):
                outside.append(unreadable[-1])

    if len(outside) > max(0.5, max_bad_fraction or 0) * len(rows):
        raise UserError(
            f"{outside[0].location}: {outside[0].reason}, as are {len(outside)} of {len(rows)} sampled spans.\n"
            f"  {_HOW_TIMES_ARE_READ}"
        )
    if max_bad_fraction is not None:
        _refuse_too_many_unreadable(index, unreadable, len(rows), max_bad_fraction)
    _refuse_unused_times(index, seconds)
    _check_stated_lengths(index, {row: length for row, length in seconds.items() if length > 0})


def _refuse_too_many_unreadable(
    index: ManifestIndex, unreadable: list[LeftOut], sample_size: int, max_bad_fraction: float
) -> None:
    """Raise an error if more than `max_bad_fraction` of the sample is unreadable, allowing for sampling error."""
    limit = max_bad_fraction
    count = f"{len(unreadable)} of {sample_size}"
    if sample_size < len(index):
        limit += _MARGIN_FOR_AN_UNLUCKY_SAMPLE
        count += " sampled"
    if is_too_many(len(unreadable), sample_size, limit):
        raise too_many_error(str(index.path), count, unreadable, max_bad_fraction)


def _check_stated_lengths(index: ManifestIndex, seconds: dict[int, float]) -> None:
    """Compare the manifest's lengths with the measured `seconds` of each sampled row.

    Warn if some are far off. Raise a UserError if more than a quarter are, unless the rows are chats.
    """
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
    # A quarter is enough for an error: if lengths are in seconds, those under 1 round to 0, and are then measured.
    # Chats only get a warning, because some count the model's subsampled frames and have a budget to match.
    if len(wrong) <= len(seconds) / 4 or is_chat:
        log.warning(f"{example}, and {len(wrong)} of {len(seconds)} sampled lengths are wrong. {_HOW_TO_FIX_LENGTHS}")
        return
    unit = _guess_unit(statistics.median(wrong.values()))
    raise UserError(
        f"{example}, so lengths seem to be {unit}.\n  source_len counts 10 ms frames. {_HOW_TO_FIX_LENGTHS}"
    )


def _guess_unit(ratio: float) -> str:
    """Return a phrase such as "in seconds" for the unit that explains this ratio of stated to true length."""
    for unit, expected in _RATIO_BY_UNIT.items():
        if expected / _UNIT_TOLERANCE < ratio < expected * _UNIT_TOLERANCE:
            return f"in {unit}"
    return "made up, or in another unit"


def _refuse_unused_times(index: ManifestIndex, seconds: Mapping[int, float]) -> None:
    """Raise a UserError if two unused columns look like the times of a span inside the audio in most rows.

    `seconds` maps each sampled row to its duration.
    """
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
        for span in _candidate_spans(values):
            stated[span] += 1
            if _selects_part_of_file(span, values, length, describe(clip, index.options.raw_rate).rate):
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
                "  If each transcript covers the whole file, set dataset_conf.columns.start=null."
            )


def _candidate_spans(values: Mapping[str, str]) -> list[times.PossibleSpan]:
    """Return the pairs of columns that may hold a span, judging by their names or by values like 00:00:01.000."""
    timed = [name for name, value in values.items() if times.is_number_or_time(value)]
    clocks = [times.PossibleSpan(*pair) for pair in pairwise(name for name in timed if times.is_clock(values[name]))]
    return list(dict.fromkeys(_spans_by_name(tuple(timed)) + clocks))


@lru_cache(maxsize=64)
def _spans_by_name(columns: tuple[str, ...]) -> list[times.PossibleSpan]:
    """Return the pairs of columns whose names suggest the times of a span, cached."""
    return times.possible_spans(list(columns))


def _selects_part_of_file(span: times.PossibleSpan, values: Mapping[str, str], seconds: float, rate: int) -> bool:
    """Return whether a row's two possible times, in some unit, select a part of audio that is `seconds` long.

    Times that are as far apart as the file is long do not count: they only say where it was cut from.
    """
    interpretations = list(_interpretations(span, values, rate))
    if any(math.isclose(length, seconds, rel_tol=_SPAN_TOLERANCE) for _, length in interpretations):
        return False
    limit = seconds * (1 + _SPAN_TOLERANCE)
    return any(
        start >= 0 and length >= _SHORTEST_SPAN_SECONDS and start + length <= limit for start, length in interpretations
    )


def _interpretations(span: times.PossibleSpan, values: Mapping[str, str], rate: int) -> Iterator[tuple[float, float]]:
    """Yield the span's start and length in seconds, for each unit that its numbers may have."""
    start, other = (times.parse_time(values[name].replace(",", ".")) for name in (span.start, span.other))
    length = other if span.has_duration else other - start
    per_second = [1, 1000, rate]
    if times.is_clock(values[span.start]):
        per_second = [1]
    elif not times.INDEX_WORDS.isdisjoint(words_in(span.start)):
        per_second = [1000, rate]
    for unit in per_second:
        yield start / unit, length / unit
