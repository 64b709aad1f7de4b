"""Compares an index with the audio behind it: is that there, and do the lengths fit it?"""

import statistics

from ds_train.data.bad_data import is_too_many, too_many_error
from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import evenly_spaced
from ds_train.errors import UserError
from ds_train.log import log
from ds_train.speech.audio import FRAMES_PER_SECOND, duration
from ds_train.speech.clips import BadUtterance, is_url
from ds_train.speech.index import ManifestIndex
from ds_train.speech.recording import SpanOutside
from ds_train.speech.sources.chats import audio_paths
from ds_train.speech.unused_times import refuse_unused_times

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
