"""Looks at a sample of the audio behind a manifest: is it there, and do the stated lengths fit it?"""

import statistics

from ds_train.data.bad_data import is_too_many, too_many_error
from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import evenly_spaced
from ds_train.errors import UserError
from ds_train.speech.audio import FRAMES_PER_SECOND, BadUtterance, duration, is_ours_to_read
from ds_train.speech.index import ManifestIndex

_SAMPLE_SIZE = 200
_MARGIN_FOR_AN_UNLUCKY_SAMPLE = 0.1

# A stated length over the true one. Outside this range it is wrong, and its size may tell the unit that was meant.
_LOWEST_RIGHT_RATIO = 0.4
_HIGHEST_RIGHT_RATIO = 2.5
_RATIO_BY_UNIT = {"seconds": 0.01, "milliseconds": 10, "samples": 160}
_UNIT_TOLERANCE = 3.5  # 160 is for 16 kHz, and other rates should count as samples too


def check_sample(index: ManifestIndex, max_bad_fraction: float) -> None:
    """Reads only headers. Stops a run that is bound to fail, or to batch by wrong lengths."""
    rows = evenly_spaced(len(index), _SAMPLE_SIZE)
    unreadable = []
    ratios = {}
    for row in rows:
        clip = index.clip(row)
        if not is_ours_to_read(clip.path):
            continue
        try:
            true_frames = duration(clip) * FRAMES_PER_SECOND
        except BadUtterance as error:
            unreadable.append(LeftOut(index.location(row), str(error)))
            continue
        if true_frames > 0:
            ratios[row] = int(index.source_len[row]) / true_frames

    _refuse_too_many_unreadable(index, unreadable, len(rows), max_bad_fraction)
    _refuse_wrong_unit(index, ratios)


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


def _refuse_wrong_unit(index: ManifestIndex, ratios: dict[int, float]) -> None:
    wrong = {row: ratio for row, ratio in ratios.items() if not _LOWEST_RIGHT_RATIO < ratio < _HIGHEST_RIGHT_RATIO}
    # A quarter is enough: in seconds, a length under one rounds to none, and is then measured rightly.
    if len(wrong) <= len(ratios) / 4:
        return
    row = min(wrong)
    unit = _guess_unit(statistics.median(wrong.values()))
    raise UserError(
        f"{index.location(row)}: source_len is {index.source_len[row]} for {duration(index.clip(row)):.2f} s of "
        f"audio, so lengths seem to be in {unit}.\n  source_len counts 10 ms frames. Correct it, or leave it out."
    )


def _guess_unit(ratio: float) -> str:
    for unit, expected in _RATIO_BY_UNIT.items():
        if expected / _UNIT_TOLERANCE < ratio < expected * _UNIT_TOLERANCE:
            return unit
    return "another unit"
