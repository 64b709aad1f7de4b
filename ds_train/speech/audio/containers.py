"""Decodes with PyAV the audio that libsndfile cannot read.

Lengths are counted by decoding, because the headers of these formats are often wrong.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.decoders import SpanOutside, require_span_inside, require_within_limit, to_mono

# Only these formats are allowed: FFmpeg also reads playlists, and would open the files and URLs in them.
_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_SECONDS_TO_SETTLE = 1.0  # a decoder's first frames after a seek are inaccurate
_TOLERATED_MISSING_SECONDS = 0.5
_HIGHEST_USUAL_RATE = 48000  # at higher rates the length limit shrinks, so that memory use stays the same


@contextmanager
def open_container(clip: Clip, file: BinaryIO) -> Iterator["ContainerRecording"]:
    """Open audio with PyAV for a `with` block. Errors while opening or decoding become `BadUtterance`."""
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
    """Return an MP3's duration by adding up its frames without decoding them, or 0 if it has none."""
    try:
        with av.open(mp3, "r", format="mp3", metadata_errors="ignore") as container:
            packets = container.demux(audio=0)
            return float(sum(packet.duration * packet.time_base for packet in packets if packet.duration))
    except (av.FFmpegError, OSError, ValueError, IndexError):
        return 0
    finally:
        mp3.seek(0)


class ContainerRecording:
    """A `Recording` of a container's first audio stream. It can be counted or read only once."""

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
        """Return the number of samples in the clip's span, by decoding it. Raise `BadUtterance` if it is too long."""
        return sum(map(len, self._blocks_within_limit()))

    def read(self) -> np.ndarray:
        """Return the clip's span as mono float32 samples. Raise `BadUtterance` if it is too long."""
        return np.concatenate([np.empty(0, np.float32), *self._blocks_within_limit()])

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the clip's span as blocks of mono float32 samples, with no limit on length."""
        clip = self._clip
        first = round(clip.start * self.rate)
        last = math.inf if clip.end is None else round(clip.end * self.rate)
        as_float = av.AudioResampler("fltp")
        position, frames = self._seek_before(clip.start)
        for frame in chain.from_iterable(map(as_float.resample, frames)):
            block = to_mono(clip, frame.to_ndarray().T)
            yield block[max(0, first - position) : int(min(len(block), last - position))]
            position += len(block)
            if position >= last:
                return
        self._require_not_truncated(position / self.rate)
        require_span_inside(clip, position / self.rate)

    def _blocks_within_limit(self) -> Iterator[np.ndarray]:
        """Yield the blocks of `blocks`, and raise `BadUtterance` once they exceed the length limit."""
        count = 0
        for block in self.blocks():
            count += len(block)
            require_within_limit(self._clip, count / min(self.rate, _HIGHEST_USUAL_RATE))
            yield block

    def _decode(self) -> Iterator[av.AudioFrame]:
        """Yield decoded frames from the container's current position. In an MP3, invalid packets are skipped."""
        for packet in self._container.demux(self._stream):
            try:
                yield from self._stream.decode(packet)
            except av.InvalidDataError:
                if self._container.format.name != "mp3":  # an MP3 may have tags between its frames
                    raise

    def _seek_before(self, seconds: float) -> tuple[int, Iterator[av.AudioFrame]]:
        """Seek to shortly before `seconds`. Return the sample number there, and the frames from there on."""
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

    def _require_not_truncated(self, decoded_seconds: float) -> None:
        """Raise `BadUtterance` if an MP4 decodes to less audio than its header states.

        Other containers are not checked, because only MP4 always states the true length.
        """
        stream = self._stream
        if "mp4" not in self._container.format.name or not stream.duration or not stream.time_base:
            return
        if decoded_seconds < stream.duration * stream.time_base - _TOLERATED_MISSING_SECONDS:
            raise BadUtterance(f"audio is cut short: {self._clip.name}")
