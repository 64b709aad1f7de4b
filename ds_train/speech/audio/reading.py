"""Reads audio as mono samples at the model's rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import soxr

from ds_train.data.dataset import LENGTH_PER_SECOND
from ds_train.speech.audio.clips import BadUtterance, Clip, open_bytes
from ds_train.speech.audio.decoders import Recording, SoundFileRecording, open_sound_file

FRAMES_PER_SECOND = LENGTH_PER_SECOND  # an utterance's length counts 10 ms frames
MIN_SECONDS = 0.1  # a model's subsampling leaves no frames of a shorter clip
USUAL_RATE = 16000


class AudioFormat(NamedTuple):
    """The sample rate and the number of channels of an audio file."""

    rate: int
    channels: int


def describe(clip: Clip, raw_rate: int = USUAL_RATE) -> AudioFormat:
    """Return the sample rate and the number of channels of the clip's file. The clip's span is ignored."""
    with _open(Clip(clip.path, offset=clip.offset, size=clip.size), raw_rate) as recording:
        return AudioFormat(recording.rate, recording.channels)


def count_frames(seconds: float) -> int:
    """Return the number of whole 10 ms frames in a duration."""
    return int(seconds * FRAMES_PER_SECOND + 1e-6)  # without the epsilon, 0.29 s would be 28 frames


def duration(clip: Clip, raw_rate: int = USUAL_RATE) -> float:
    """Return the clip's duration in seconds.

    A `.pcm` file has no header, so its rate is taken to be `raw_rate`. Audio that only PyAV reads is decoded to measure
    it, and raises `BadUtterance` if it is over the length limit.
    """
    with _open(clip, raw_rate) as recording:
        return recording.count() / recording.rate


def read_audio(clip: Clip, rate: int, min_seconds: float = MIN_SECONDS) -> np.ndarray:
    """Return the clip as mono float32 samples at `rate`. Only its span of the file is read.

    Raises:
        BadUtterance: The audio is missing, damaged, too long, shorter than `min_seconds`, or not finite.
    """
    with _open(clip, rate) as recording:
        file_rate = recording.rate
        samples = recording.read()
    if len(samples) < min_seconds * file_rate:
        raise BadUtterance(f"audio is too short ({len(samples) / file_rate:.3f} s, under {min_seconds}): {clip.name}")
    _require_finite(samples, clip)

    if file_rate == rate:
        return samples
    return soxr.resample(samples, file_rate, rate)


def stream_audio(clip: Clip, rate: int) -> Iterator[np.ndarray]:
    """Yield the clip as blocks of mono float32 samples at `rate`. The recording may be of any length."""
    with _open(clip, rate) as recording:
        resampler = soxr.ResampleStream(recording.rate, rate, num_channels=1)
        for block in recording.blocks():
            _require_finite(block, clip)
            yield block if recording.rate == rate else resampler.resample_chunk(block)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def change_speed(samples: np.ndarray, rate: int, factor: float) -> np.ndarray:
    """Return the samples played `factor` times as fast. The pitch changes too, as with sox's `speed`."""
    if factor == 1:
        return samples
    return soxr.resample(samples, rate * factor, rate)


def _require_finite(samples: np.ndarray, clip: Clip) -> None:
    """Raise `BadUtterance` if the samples hold NaN or infinity."""
    if not np.isfinite(samples).all():
        raise BadUtterance(f"audio holds NaN or infinity: {clip.name}")


@contextmanager
def _open(clip: Clip, raw_rate: int) -> Iterator[Recording]:
    """Open the clip for a `with` block, with libsndfile if it can read the audio, and otherwise with PyAV."""
    with open_bytes(clip) as file:
        sound = open_sound_file(clip, file, raw_rate)
        if sound is not None:
            with sound:
                yield SoundFileRecording(clip, sound)
            return

        # FFmpeg's libraries are large, and most corpora never need them.
        from ds_train.speech.audio.containers import open_container

        with open_container(clip, file) as recording:
            yield recording
