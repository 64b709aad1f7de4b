"""Reads audio as mono samples at the model's rate."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from ds_train.data.dataset import LENGTH_PER_SECOND
from ds_train.errors import RunError
from ds_train.redaction import redacted

FRAMES_PER_SECOND = LENGTH_PER_SECOND  # an utterance's length counts 10 ms frames
MIN_SECONDS = 0.1  # a shorter clip does not survive a model's subsampling
MAX_SECONDS = 3600

# A writer that streams cannot go back to fill in a WAV's size, and leaves a huge one.
_UNKNOWN_SIZE = 0x7FFF0000
_TOLERATED_MISSING_BYTES = 1024
# Segment files often round their last end up.
_TOLERATED_OVERRUN_SECONDS = 0.5
_INT16_TO_FLOAT = 2.0**-15
_NEED_FFMPEG = (".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr", ".pcm")


class BadUtterance(RunError):
    """One utterance cannot be used. The run goes on without it."""


class Clip(NamedTuple):
    """Where an utterance's audio is: a file, or a span of it in seconds."""

    path: str
    start: float = 0.0
    end: float | None = None

    def located(self, manifest_folder: Path) -> "Clip":
        """A relative path is looked for in the current folder, then beside the manifest."""
        return Clip(_locate(self.path, manifest_folder), self.start, self.end)


def is_ours_to_read(path: str) -> bool:
    """URLs, and the formats that need ffmpeg, are left to the back end's own loader."""
    return "://" not in path and Path(path).suffix.lower() not in _NEED_FFMPEG


def default_key(path: str) -> str:
    """The file's stem. Nothing of a URL's password or query may get into it."""
    if "://" in path:
        path = redacted(path).partition("?")[0]
    return Path(path).stem


def count_frames(seconds: float) -> int:
    return int(seconds * FRAMES_PER_SECOND + 1e-6)  # without the nudge, 0.29 s would be 28 frames


def duration(clip: Clip) -> float:
    """In seconds, from the header alone."""
    with _open(clip) as file:
        first, last = _span(clip, file)
        return (last - first) / file.samplerate


def read_audio(clip: Clip, rate: int) -> np.ndarray:
    """The clip as mono float32 samples at `rate`. Only its span of the file is read."""
    with _open(clip) as file:
        file_rate = file.samplerate
        samples = _read_span(clip, file)
    if len(samples) < MIN_SECONDS * file_rate:
        raise BadUtterance(f"audio is too short ({len(samples) / file_rate:.3f} s, under {MIN_SECONDS}): {clip.path}")

    mono = _to_mono(samples)
    if not np.isfinite(mono).all():
        raise BadUtterance(f"audio holds NaN or infinity: {clip.path}")

    if file_rate == rate:
        return mono
    return soxr.resample(mono, file_rate, rate)


def change_speed(samples: np.ndarray, rate: int, factor: float) -> np.ndarray:
    """Faster and higher, or slower and lower, as sox's `speed` does it."""
    if factor == 1:
        return samples
    return soxr.resample(samples, rate * factor, rate)


def _locate(source: str, manifest_folder: Path) -> str:
    """A path that is not found stays as it is, for the error to quote."""
    spellings = [source]
    if "\\" in source:  # the manifest may have been written on Windows
        spellings.append(source.replace("\\", "/"))
    for spelling in spellings:
        for path in (Path(spelling).expanduser(), manifest_folder / spelling):
            try:
                if path.exists():
                    return str(path)
            except (OSError, ValueError):  # a name too long, or with a NUL in it
                return source
    return source


def _open(clip: Clip) -> soundfile.SoundFile:
    try:
        path = Path(clip.path)
        if not path.is_file():
            message = f"audio file not found: {clip.path}"
            if not path.is_absolute():
                message += " (looked in the current folder and beside the manifest)"
            raise BadUtterance(message)
        if path.stat().st_size == 0:
            raise BadUtterance(f"audio file is empty: {clip.path}")
        return soundfile.SoundFile(clip.path)
    except (soundfile.SoundFileError, OSError, TypeError, ValueError) as error:
        raise BadUtterance(f"not a readable audio file (WAV, FLAC, MP3 or Ogg): {clip.path}") from error


def _read_span(clip: Clip, file: soundfile.SoundFile) -> np.ndarray:
    """The clip's (samples, channels), if the file holds them all."""
    first, last = _span(clip, file)
    count = last - first
    if count > MAX_SECONDS * file.samplerate:
        raise BadUtterance(f"audio is longer than the limit of {MAX_SECONDS} s: {clip.path}")
    try:
        file.seek(first)
        samples = _read_float32(file, count)
    except soundfile.SoundFileError as error:
        raise BadUtterance(f"audio is damaged or cut short: {clip.path}") from error

    lacks_samples = len(samples) < count - MIN_SECONDS * file.samplerate
    runs_to_the_end = clip.end is None
    if lacks_samples or (runs_to_the_end and _is_cut_short(file)):
        raise BadUtterance(f"audio is cut short: {clip.path}")
    return samples


def _read_float32(file: soundfile.SoundFile, count: int) -> np.ndarray:
    if file.subtype == "PCM_16":  # the same numbers, but numpy converts them several times as fast as libsndfile
        integers = file.read(count, dtype="int16", always_2d=True)
        return np.multiply(integers, _INT16_TO_FLOAT, dtype=np.float32)
    return file.read(count, dtype="float32", always_2d=True)


def _to_mono(samples: np.ndarray) -> np.ndarray:
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    return samples.mean(axis=1)


def _span(clip: Clip, file: soundfile.SoundFile) -> tuple[int, int]:
    """The clip's first sample in the file, and the one after its last."""
    length = file.frames / file.samplerate
    starts_outside = clip.start > length
    ends_outside = clip.end is not None and clip.end > length + _TOLERATED_OVERRUN_SECONDS
    if starts_outside or ends_outside:
        raise BadUtterance(f"the span {clip.start} to {clip.end} s is outside the {length:.2f} s of {clip.path}")

    last = file.frames
    if clip.end is not None:
        last = min(last, round(clip.end * file.samplerate))
    first = round(clip.start * file.samplerate)
    return first, last


def _is_cut_short(file: soundfile.SoundFile) -> bool:
    """libsndfile reads what is left of a truncated WAV or Ogg without an error, but notes it in its log."""
    notes = file.extra_info
    is_truncated_ogg = "lacks an end-of-stream bit" in notes and "Junk after the last page" in notes
    if is_truncated_ogg:
        return True

    wav_sizes = re.search(r"data\s*: (\d+) \(should be (\d+)\)", notes)
    if wav_sizes is None:
        return False
    declared_bytes = int(wav_sizes[1])
    actual_bytes = int(wav_sizes[2])
    return actual_bytes + _TOLERATED_MISSING_BYTES < declared_bytes < _UNKNOWN_SIZE
