"""What the two decoders of audio share: their interface, and the rules for a span.

Decodes with PyAV, for what libsndfile cannot read. The length is counted, since these headers are often wrong.

Decodes with libsndfile, which is quick, takes the length from the header, and seeks exactly.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import BinaryIO, Protocol

import av
import numpy as np
import soundfile
from av.container import InputContainer

from ds_train.speech.audio.clips import BadUtterance, Clip

MAX_SECONDS = 3600

# Segment files often round their last end up.
_TOLERATED_OVERRUN_SECONDS = 0.5


# FFmpeg also reads playlists, and would open the files and URLs that one names.
_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_SECONDS_TO_SETTLE = 1.0  # a decoder's first frames after a seek are not right
_TOLERATED_MISSING_IN_CONTAINER = 0.5
_HIGHEST_USUAL_RATE = 48000  # at a higher one the limit on length is lower, to hold the same memory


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


@contextmanager
def open_container(clip: Clip, file: BinaryIO) -> Iterator["ContainerRecording"]:
    file.seek(0)
    try:
        container = av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise BadUtterance(f"not a readable audio file: {clip.name}") from error
    with container:
        try:
            yield ContainerRecording(clip, container)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadUtterance(f"audio is damaged or cut short: {clip.name}") from error


def count_mp3_seconds(mp3: BinaryIO) -> float:
    """From its frames, without decoding them. 0 if it has none."""
    try:
        with av.open(mp3, "r", format="mp3", metadata_errors="ignore") as container:
            packets = container.demux(audio=0)
            return float(sum(packet.duration * packet.time_base for packet in packets if packet.duration))
    except (av.FFmpegError, OSError, ValueError, IndexError):
        return 0
    finally:
        mp3.seek(0)


class ContainerRecording:
    """A `Recording` of a container's first audio stream. It can be counted or read, once."""

    def __init__(self, clip: Clip, container: InputContainer) -> None:
        if not container.streams.audio:
            raise BadUtterance(f"the file holds no audio: {clip.name}")
        self._clip = clip
        self._container = container
        self._stream = container.streams.audio[0]
        self._stream.codec_context.thread_count = 1
        self._frames = self._decode()
        first_frame = next(self._frames, None)
        if first_frame is None:
            raise BadUtterance(f"not a readable audio file: {clip.name}")
        self._first_frame = first_frame
        self.rate = first_frame.sample_rate
        self.channels = len(first_frame.layout.channels)

    def count(self) -> int:
        return sum(map(len, self._blocks_within_limit()))

    def read(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *self._blocks_within_limit()])

    def blocks(self) -> Iterator[np.ndarray]:
        clip = self._clip
        first = round(clip.start * self.rate)
        last = math.inf if clip.end is None else round(clip.end * self.rate)
        as_float = av.AudioResampler("fltp")
        position, frames = self._frames_from_before(clip.start)
        for frame in chain.from_iterable(map(as_float.resample, frames)):
            block = to_mono(clip, frame.to_ndarray().T)
            yield block[max(0, first - position) : int(min(len(block), last - position))]
            position += len(block)
            if position >= last:
                return
        self._require_whole(position / self.rate)
        require_span_inside(clip, position / self.rate)

    def _blocks_within_limit(self) -> Iterator[np.ndarray]:
        count = 0
        for block in self.blocks():
            count += len(block)
            require_within_limit(self._clip, count / min(self.rate, _HIGHEST_USUAL_RATE))
            yield block

    def _decode(self) -> Iterator[av.AudioFrame]:
        for packet in self._container.demux(self._stream):
            try:
                yield from self._stream.decode(packet)
            except av.InvalidDataError:
                if self._container.format.name != "mp3":  # which may have tags between its frames
                    raise

    def _frames_from_before(self, seconds: float) -> tuple[int, Iterator[av.AudioFrame]]:
        """With the number of the sample that they start at."""
        origin = self._first_frame.time
        time_base = self._stream.time_base
        if seconds <= _SECONDS_TO_SETTLE or origin is None or time_base is None:
            return 0, chain([self._first_frame], self._frames)

        self._container.seek(int((origin + seconds - _SECONDS_TO_SETTLE) / time_base), stream=self._stream)
        frames = self._decode()
        frame = next(frames, None)
        if frame is None or frame.time is None or frame.time - origin > seconds:
            raise SpanOutside(f"the span from {seconds} s is outside the audio, or cannot be found: {self._clip.name}")
        return round((frame.time - origin) * self.rate), chain([frame], frames)

    def _require_whole(self, decoded_seconds: float) -> None:
        """Of these containers, only MP4 always states the true length."""
        stream = self._stream
        if "mp4" not in self._container.format.name or not stream.duration or not stream.time_base:
            return
        if decoded_seconds < stream.duration * stream.time_base - _TOLERATED_MISSING_IN_CONTAINER:
            raise BadUtterance(f"audio is cut short: {self._clip.name}")


def open_sound_file(clip: Clip, file: BinaryIO, raw_rate: int) -> soundfile.SoundFile | None:
    """None where libsndfile cannot read the file, or does not know its length."""
    if clip.path.lower().endswith(".pcm"):
        return soundfile.SoundFile(file, samplerate=raw_rate, channels=1, subtype="PCM_16", format="RAW")
    counted_seconds = None
    if _is_mp3_without_length(file):
        pass  # FFmpeg's libraries are large

        counted_seconds = count_mp3_seconds(file)
    is_whole_file = getattr(file, "name", None) == clip.path
    try:
        sound = soundfile.SoundFile(clip.path if is_whole_file else file)  # by its path, it needs no calls to Python
    except (soundfile.SoundFileError, TypeError, ValueError):
        return None

    # For such an MP3 it guesses from the file's size and the first frame's bit rate, and reads no further than that.
    seconds = sound.frames / sound.samplerate
    guesses_wrongly = counted_seconds is not None and abs(seconds - counted_seconds) > _TOLERATED_MISSING_SECONDS
    if guesses_wrongly or sound.frames >= _UNKNOWN_FRAMES:
        sound.close()
        return None
    return sound


def _is_mp3_without_length(file: BinaryIO) -> bool:
    """An MP3 states its length in its first frame, if at all. That frame follows the tags."""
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
        last = self._sound.frames
        if self._clip.end is not None:
            last = min(last, round(self._clip.end * self.rate))
        return last - self._first

    def read(self) -> np.ndarray:
        require_within_limit(self._clip, self.count() / self.rate)
        (samples,) = self._blocks_of([self.count()])
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        size = _BLOCK_SECONDS * self.rate
        whole_blocks, rest = divmod(self.count(), size)
        return self._blocks_of(chain(repeat(size, whole_blocks), [rest]))

    def _blocks_of(self, sizes: Iterable[int]) -> Iterator[np.ndarray]:
        clip = self._clip
        missing = 0
        try:
            self._go_to_the_span()
            for size in sizes:
                samples = self._read_float32(size)
                missing += size - len(samples)
                if missing > _TOLERATED_MISSING_SECONDS * self.rate:
                    raise BadUtterance(f"audio is cut short: {clip.name}")
                yield to_mono(clip, samples)
        except soundfile.SoundFileError as error:
            raise BadUtterance(f"audio is damaged or cut short: {clip.name}") from error

        runs_to_the_end = clip.end is None
        if runs_to_the_end and self._is_cut_short():
            raise BadUtterance(f"audio is cut short: {clip.name}")

    def _go_to_the_span(self) -> None:
        if self._sound.seekable():
            self._sound.seek(self._first)
        else:  # as with GSM
            self._sound.read(self._first, dtype="int16")

    def _read_float32(self, count: int) -> np.ndarray:
        # For PCM_16 the numbers are the same, but numpy converts them several times as fast as libsndfile.
        if self._sound.subtype == "PCM_16":
            integers = self._sound.read(count, dtype="int16", always_2d=True)
            return np.multiply(integers, _INT16_TO_FLOAT, dtype=np.float32)
        return self._sound.read(count, dtype="float32", always_2d=True)

    def _is_cut_short(self) -> bool:
        """libsndfile reads what is left of a truncated WAV or Ogg without an error, but notes it in its log."""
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
