"""The interface and the checks that both audio decoders share, and the decoder that uses libsndfile.

libsndfile is tried first: it is fast, takes the length from the header, and seeks exactly. `containers.py` has the PyAV
decoder for all other audio.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import BinaryIO, Protocol

import numpy as np
import soundfile

from ds_train.data.dataset import HOW_TO_CUT
from ds_train.speech.audio.clips import BadUtterance, Clip

MAX_SECONDS = 3600

# Segment files often round their last end up.
_TOLERATED_OVERRUN_SECONDS = 0.5

# A writer that streams cannot go back to fill in a WAV's size, and leaves a huge one.
_UNKNOWN_SIZE = 0x7FFF0000
_UNKNOWN_FRAMES = 2**62
_TOLERATED_MISSING_BYTES = 1024
_TOLERATED_MISSING_SECONDS = 0.1
_INT16_TO_FLOAT = 2.0**-15
_ID3_HEADER_BYTES = 10
_XING_SEARCH_BYTES = 64
_BLOCK_SECONDS = 10


class SpanOutside(BadUtterance):
    """The clip's span does not lie within its file."""


class Recording(Protocol):
    """A clip that a decoder has opened. Its methods raise `BadUtterance` for audio that cannot be used."""

    rate: int
    channels: int

    def count(self) -> int:
        """Return the number of samples in the clip's span."""

    def read(self) -> np.ndarray:
        """Return the clip's span as mono float32 samples."""

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the clip's span as blocks of mono float32 samples, with no limit on length."""


def require_span_inside(clip: Clip, seconds_in_file: float) -> None:
    """Raise `SpanOutside` if the clip starts after the end of its file, or ends over 0.5 s after it."""
    starts_outside = clip.start > seconds_in_file
    ends_outside = clip.end is not None and clip.end > seconds_in_file + _TOLERATED_OVERRUN_SECONDS
    if starts_outside or ends_outside:
        span = f"{clip.start} to {clip.end} s"
        raise SpanOutside(f"the span {span} is outside the {seconds_in_file:.2f} s of {clip.name}")


def require_within_limit(clip: Clip, seconds: float) -> None:
    """Raise `BadUtterance` if `seconds` is more than `MAX_SECONDS`."""
    if seconds > MAX_SECONDS:
        raise BadUtterance(f"audio is longer than the limit of {MAX_SECONDS} s: {clip.name}. {HOW_TO_CUT}")


def to_mono(clip: Clip, samples: np.ndarray) -> np.ndarray:
    """Return the clip's channel of a (samples, channels) array, or the mean of all if the clip names none.

    Mono audio is returned whichever channel is named. Otherwise, raise `BadUtterance` if that channel is missing.
    """
    channels = samples.shape[1]
    if channels == 1:
        return np.ascontiguousarray(samples[:, 0])
    if clip.channel is None:
        return samples.mean(axis=1)
    if clip.channel >= channels:
        raise BadUtterance(f"the audio has no channel {clip.channel}, counted from 0: {clip.name}")
    return np.ascontiguousarray(samples[:, clip.channel])


def open_sound_file(clip: Clip, file: BinaryIO, raw_rate: int) -> soundfile.SoundFile | None:
    """Open audio with libsndfile. Return None if libsndfile cannot read it, or would get its length wrong."""
    if clip.path.lower().endswith(".pcm"):
        return soundfile.SoundFile(file, samplerate=raw_rate, channels=1, subtype="PCM_16", format="RAW")
    counted_seconds = None
    if _is_mp3_without_length(file):
        from ds_train.speech.audio.containers import count_mp3_seconds  # FFmpeg's libraries are large

        counted_seconds = count_mp3_seconds(file)
    is_whole_file = getattr(file, "name", None) == clip.path
    try:
        sound = soundfile.SoundFile(clip.path if is_whole_file else file)  # a path avoids callbacks into Python
    except (soundfile.SoundFileError, TypeError, ValueError):
        return None

    # If an MP3 states no length, libsndfile guesses one from the file's size and the first frame's bit rate, and
    # stops reading there.
    seconds = sound.frames / sound.samplerate
    guesses_wrongly = counted_seconds is not None and abs(seconds - counted_seconds) > _TOLERATED_MISSING_SECONDS
    if guesses_wrongly or sound.frames >= _UNKNOWN_FRAMES:
        sound.close()
        return None
    return sound


def _is_mp3_without_length(file: BinaryIO) -> bool:
    """Return whether the file is an MP3 whose first frame, after any ID3 tag, does not state its length."""
    start = file.read(_XING_SEARCH_BYTES)
    if start.startswith(b"ID3") and len(start) >= _ID3_HEADER_BYTES:
        tag_bytes = sum(byte << shift for byte, shift in zip(start[6:10], (21, 14, 7, 0), strict=True))
        file.seek(_ID3_HEADER_BYTES + tag_bytes)
        start = file.read(_XING_SEARCH_BYTES)
    file.seek(0)
    is_mpeg_frame = int.from_bytes(start[:2], "big") >= 0xFFE0
    return is_mpeg_frame and b"Xing" not in start and b"Info" not in start


class SoundFileRecording:
    """A `Recording` that libsndfile has opened."""

    def __init__(self, clip: Clip, sound: soundfile.SoundFile) -> None:
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels
        self._clip = clip
        self._sound = sound
        require_span_inside(clip, sound.frames / self.rate)
        self._first = round(clip.start * self.rate)

    def count(self) -> int:
        """Return the number of samples in the clip's span, according to the header."""
        last = self._sound.frames
        if self._clip.end is not None:
            last = min(last, round(self._clip.end * self.rate))
        return last - self._first

    def read(self) -> np.ndarray:
        """Return the clip's span as mono float32 samples. Raise `BadUtterance` if it is too long."""
        require_within_limit(self._clip, self.count() / self.rate)
        (samples,) = self._read_blocks([self.count()])
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the clip's span as blocks of mono float32 samples, with no limit on length."""
        size = _BLOCK_SECONDS * self.rate
        whole_blocks, rest = divmod(self.count(), size)
        return self._read_blocks(chain(repeat(size, whole_blocks), [rest]))

    def _read_blocks(self, sizes: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield consecutive mono blocks of these sizes from the span's start.

        Raise `BadUtterance` if the audio is damaged or truncated.
        """
        clip = self._clip
        missing = 0
        try:
            self._seek_to_span_start()
            for size in sizes:
                samples = self._read_float32(size)
                missing += size - len(samples)
                if missing > _TOLERATED_MISSING_SECONDS * self.rate:
                    raise BadUtterance(f"audio is cut short: {clip.name}")
                yield to_mono(clip, samples)
        except soundfile.SoundFileError as error:
            raise BadUtterance(f"audio is damaged or cut short: {clip.name}") from error

        runs_to_the_end = clip.end is None
        if runs_to_the_end and self._is_truncated():
            raise BadUtterance(f"audio is cut short: {clip.name}")

    def _seek_to_span_start(self) -> None:
        """Move to the span's first sample, by reading up to it if the file cannot seek."""
        if self._sound.seekable():
            self._sound.seek(self._first)
        else:  # some codecs, such as GSM, cannot seek
            self._sound.read(self._first, dtype="int16")

    def _read_float32(self, count: int) -> np.ndarray:
        """Read up to `count` samples as a float32 array of (samples, channels)."""
        # For PCM_16 the numbers are the same, but numpy converts them several times as fast as libsndfile.
        if self._sound.subtype == "PCM_16":
            integers = self._sound.read(count, dtype="int16", always_2d=True)
            return np.multiply(integers, _INT16_TO_FLOAT, dtype=np.float32)
        return self._sound.read(count, dtype="float32", always_2d=True)

    def _is_truncated(self) -> bool:
        """Return whether the file is a truncated WAV or Ogg.

        libsndfile reads such a file without an error, and only notes the truncation in its log.
        """
        notes = self._sound.extra_info
        is_truncated_ogg = "lacks an end-of-stream bit" in notes and "Junk after the last page" in notes
        if is_truncated_ogg:
            return True

        wav_sizes = re.search(r"data\s*: (\d+) \(should be (\d+)\)", notes)
        if wav_sizes is None:
            return False
        declared_bytes = int(wav_sizes[1])
        actual_bytes = int(wav_sizes[2])
        return actual_bytes + _TOLERATED_MISSING_BYTES < declared_bytes < _UNKNOWN_SIZE
