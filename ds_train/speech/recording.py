"""What the two decoders of audio share: their interface, and the rules for a span."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ds_train.speech.clips import BadUtterance, Clip

MAX_SECONDS = 3600

# Segment files often round their last end up.
_TOLERATED_OVERRUN_SECONDS = 0.5


class SpanOutside(BadUtterance):
    """The clip's span does not lie within its file."""


class Recording(Protocol):
    """One open clip. Its methods raise `BadUtterance`."""

    rate: int
    channels: int

    def count(self) -> int:
        """The samples in the clip's span."""

    def read(self) -> np.ndarray:
        """Those samples, as mono float32."""

    def blocks(self) -> Iterator[np.ndarray]:
        """The same, a block at a time, and without the limit on length."""


def require_span_inside(clip: Clip, seconds_in_file: float) -> None:
    starts_outside = clip.start > seconds_in_file
    ends_outside = clip.end is not None and clip.end > seconds_in_file + _TOLERATED_OVERRUN_SECONDS
    if starts_outside or ends_outside:
        span = f"{clip.start} to {clip.end} s"
        raise SpanOutside(f"the span {span} is outside the {seconds_in_file:.2f} s of {clip.name}")


def require_within_limit(clip: Clip, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise BadUtterance(f"audio is longer than the limit of {MAX_SECONDS} s: {clip.name}")


def to_mono(clip: Clip, samples: np.ndarray) -> np.ndarray:
    """Take the clip's channel from an array of (samples, channels), or else the mean of all."""
    channels = samples.shape[1]
    if channels == 1:
        return np.ascontiguousarray(samples[:, 0])
    if clip.channel is None:
        return samples.mean(axis=1)
    if clip.channel >= channels:
        raise BadUtterance(f"the audio has no channel {clip.channel}, counted from 0: {clip.name}")
    return np.ascontiguousarray(samples[:, clip.channel])
