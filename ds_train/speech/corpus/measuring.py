"""Measures the clips whose length a corpus does not state, and tells later whether those lengths still hold."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import count_frames, duration
from ds_train.speech.corpus.base_folder import Folders

UNREADABLE = -1  # the length of a clip that has none in the manifest, and cannot be measured

_MOST_SAMPLED = 200
_MOST_UNREADABLE_KEPT = 10_000


class Measurement(NamedTuple):
    """A length that depends on more than the manifest."""

    manifest: int  # by its number in the index
    clip: Clip  # as the manifest spells it
    frames: int


class Measurer:
    """Keeps what could not be read, and an even sample of the rest, so that a later start can measure those again."""

    def __init__(self, raw_rate: int) -> None:
        self._raw_rate = raw_rate
        self._unreadable: list[Measurement] = []
        self._sample: list[Measurement] = []
        self._count = 0
        self._stride = 1

    @property
    def kept(self) -> list[Measurement]:
        return self._unreadable + self._sample

    def measure(self, manifest: int, clip: Clip, folders: Folders) -> int:
        frames = _frames(clip, folders, self._raw_rate)
        is_loose_file = clip.size is None and "://" not in clip.path  # an archive is watched as a manifest is
        if frames == UNREADABLE and len(self._unreadable) < _MOST_UNREADABLE_KEPT:
            self._unreadable.append(Measurement(manifest, clip, frames))
        elif is_loose_file:
            self._add_to_sample(Measurement(manifest, clip, frames))
        return frames

    def _add_to_sample(self, measurement: Measurement) -> None:
        if self._count % self._stride == 0:
            self._sample.append(measurement)
        self._count += 1
        if len(self._sample) > _MOST_SAMPLED:
            self._sample = self._sample[::2]
            self._stride *= 2


def first_changed(kept: Sequence[Measurement], folders: Sequence[Folders], raw_rate: int) -> Measurement | None:
    for measurement in kept:
        if _frames(measurement.clip, folders[measurement.manifest], raw_rate) != measurement.frames:
            return measurement
    return None


def _frames(clip: Clip, folders: Folders, raw_rate: int) -> int:
    try:
        return count_frames(duration(structs.replace(clip, path=folders.locate(clip.path)), raw_rate))
    except BadUtterance:
        return UNREADABLE
