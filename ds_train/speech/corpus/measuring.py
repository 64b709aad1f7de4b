"""Measures the clips whose length a corpus does not state, and checks later that the lengths are still right."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import count_frames, duration
from ds_train.speech.corpus.base_folder import Folders

UNREADABLE = -1  # the length of a clip that has none in the manifest, and cannot be measured

_MAX_SAMPLED = 200
_MAX_UNREADABLE_KEPT = 10_000


class Measurement(NamedTuple):
    """A clip's length as measured from its audio."""

    manifest: int  # by its number in the index
    clip: Clip  # as the manifest spells it
    frames: int


class Measurer:
    """Measures clips, and keeps the unreadable ones and an even sample of the rest for a later start to check."""

    def __init__(self, raw_rate: int) -> None:
        self._raw_rate = raw_rate
        self._unreadable: list[Measurement] = []
        self._sample: list[Measurement] = []
        self._count = 0
        self._stride = 1

    @property
    def kept(self) -> list[Measurement]:
        """A limited selection of the measurements, for a later start to check again: unreadable clips, and a sample."""
        return self._unreadable + self._sample

    def measure(self, manifest: int, clip: Clip, folders: Folders) -> int:
        """Return the clip's length in 10 ms frames, or `UNREADABLE`, and keep some of the measurements in `kept`."""
        frames = _measure_frames(clip, folders, self._raw_rate)
        is_loose_file = clip.size is None and "://" not in clip.path  # the index's stamp detects changed archives
        if frames == UNREADABLE and len(self._unreadable) < _MAX_UNREADABLE_KEPT:
            self._unreadable.append(Measurement(manifest, clip, frames))
        elif is_loose_file:
            self._add_to_sample(Measurement(manifest, clip, frames))
        return frames

    def _add_to_sample(self, measurement: Measurement) -> None:
        """Keep every n-th measurement. When the sample is full, halve it and double n."""
        if self._count % self._stride == 0:
            self._sample.append(measurement)
        self._count += 1
        if len(self._sample) > _MAX_SAMPLED:
            self._sample = self._sample[::2]
            self._stride *= 2


def first_changed(kept: Sequence[Measurement], folders: Sequence[Folders], raw_rate: int) -> Measurement | None:
    """Measure the clips again, and return the first old measurement that no longer matches, or None."""
    for measurement in kept:
        if _measure_frames(measurement.clip, folders[measurement.manifest], raw_rate) != measurement.frames:
            return measurement
    return None


def _measure_frames(clip: Clip, folders: Folders, raw_rate: int) -> int:
    """Measure a clip's audio, and return its length in 10 ms frames, or `UNREADABLE`."""
    try:
        return count_frames(duration(structs.replace(clip, path=folders.locate(clip.path)), raw_rate))
    except BadUtterance:
        return UNREADABLE
