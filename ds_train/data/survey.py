"""Looks at the audio behind a manifest: is it there, and do the stated lengths fit it?"""

import statistics

import numpy as np

from ds_train.data.audio import FRAMES_PER_SECOND, BadUtterance, duration, is_ours_to_read
from ds_train.data.bad_data import refusal, too_many
from ds_train.data.corpus import LeftOut, Place
from ds_train.data.index import ManifestIndex
from ds_train.errors import UserError

SAMPLE_SIZE = 200
_UNITS = {"seconds": 0.01, "milliseconds": 10, "samples": 160}  # per 10 ms frame


def evenly_spaced(total: int, count: int = SAMPLE_SIZE) -> list[int]:
    return list(range(total)) if total <= count else (np.arange(count) * total // count).tolist()


def place_of(index: ManifestIndex, row: int) -> Place:
    manifest, line = index.place(row)
    return Place(index[row].key, str(manifest), line)


def check_sample(index: ManifestIndex, max_bad_fraction: float) -> None:
    """Reads the headers of a sample. Stops a run that is bound to fail, or to batch by wrong lengths."""
    rows = evenly_spaced(len(index))
    unreadable, ratios = [], {}
    for row in rows:
        clip = index.clip(row)
        try:
            if is_ours_to_read(clip.path) and (seconds := duration(clip)) > 0:
                ratios[row] = int(index.source_len[row]) / (seconds * FRAMES_PER_SECOND)
        except BadUtterance as error:
            unreadable.append(LeftOut(place_of(index, row), str(error)))
    is_whole = len(rows) == len(index)
    # A sample can be unlucky, so it must be well past the limit.
    if too_many(len(unreadable), len(rows), max_bad_fraction if is_whole else max_bad_fraction + 0.1):
        count = f"{len(unreadable)} of {len(rows)}" + ("" if is_whole else " sampled")
        raise refusal(str(index.path), count, unreadable, max_bad_fraction)
    # A length of under one second, given in seconds, was taken as missing and read from the header.
    wrong = {row: ratio for row, ratio in ratios.items() if not 0.4 < ratio < 2.5}
    if len(wrong) > len(ratios) / 4:
        raise _wrong_unit(index, wrong)


def _wrong_unit(index: ManifestIndex, ratios: dict[int, float]) -> UserError:
    row, typical = next(iter(ratios)), statistics.median(ratios.values())
    unit = next(
        (f"in {name}" for name, ratio in _UNITS.items() if ratio / 3.5 < typical < ratio * 3.5), "in another unit"
    )
    return UserError(
        f"{place_of(index, row)}: source_len is {index.source_len[row]} for {duration(index.clip(row)):.2f} s of "
        f"audio, so lengths seem to be {unit}.\n  source_len counts 10 ms frames. Correct it, or leave it out."
    )
