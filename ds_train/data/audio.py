"""Reads audio as mono samples at the model's rate."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from ds_train.errors import RunError

FRAMES_PER_SECOND = 100  # manifests count 10 ms frames
MIN_SECONDS = 0.1  # a shorter clip does not survive a model's subsampling
MAX_SECONDS = 3600

# A writer that streams cannot go back to fill in a WAV's size, and leaves a huge one.
_UNKNOWN_SIZE = 0x7FFF0000
_NEED_FFMPEG = (".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr", ".pcm")


class BadUtterance(RunError):
    """One utterance cannot be used. The run goes on without it."""


@dataclass(frozen=True)
class Clip:
    """A file, or a span of it in seconds."""

    path: str
    start: float = 0.0
    end: float | None = None


def is_ours_to_read(path: str) -> bool:
    """URLs, and the formats that need ffmpeg, are left to FunASR's own loader."""
    return "://" not in path and Path(path).suffix.lower() not in _NEED_FFMPEG


def locate(source: str, manifest_folder: Path) -> str:
    """A relative path is looked for in the current folder, then beside the manifest."""
    for spelling in dict.fromkeys([source, source.replace("\\", "/")]):
        for path in (Path(spelling).expanduser(), manifest_folder / spelling):
            try:
                if path.exists():
                    return str(path)
            except (OSError, ValueError):  # a name too long, or with a NUL in it
                return source
    return source


def duration(clip: Clip) -> float:
    """In seconds, from the header alone."""
    with _open(clip) as file:
        first, last = _span(clip, file)
        return (last - first) / file.samplerate


def read_audio(clip: Clip, rate: int) -> np.ndarray:
    """Only the clip's span is read."""
    with _open(clip) as file:
        first, last = _span(clip, file)
        if last - first > MAX_SECONDS * file.samplerate:
            raise BadUtterance(f"audio is longer than the limit of {MAX_SECONDS} s: {clip.path}")
        try:
            file.seek(first)
            samples = _read(file, last - first)
        except soundfile.SoundFileError as error:
            raise BadUtterance(f"audio is damaged or cut short: {clip.path}") from error
        if len(samples) < last - first - MIN_SECONDS * file.samplerate or (clip.end is None and _is_cut_short(file)):
            raise BadUtterance(f"audio is cut short: {clip.path}")
        file_rate = file.samplerate
    if len(samples) < MIN_SECONDS * file_rate:
        raise BadUtterance(f"audio is too short ({len(samples) / file_rate:.3f} s, under {MIN_SECONDS}): {clip.path}")
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    if not np.isfinite(mono).all():
        raise BadUtterance(f"audio holds NaN or infinity: {clip.path}")
    return mono if file_rate == rate else soxr.resample(mono, file_rate, rate)


def change_speed(samples: np.ndarray, rate: int, factor: float) -> np.ndarray:
    """Faster and higher, or slower and lower, as sox's `speed` does it."""
    return samples if factor == 1 else soxr.resample(samples, rate * factor, rate)


def _open(clip: Clip) -> soundfile.SoundFile:
    try:
        path = Path(clip.path)
        if not path.is_file():
            looked = "" if path.is_absolute() else " (looked in the current folder and beside the manifest)"
            raise BadUtterance(f"audio file not found: {clip.path}{looked}")
        if path.stat().st_size == 0:
            raise BadUtterance(f"audio file is empty: {clip.path}")
        return soundfile.SoundFile(clip.path)
    except (soundfile.SoundFileError, OSError, TypeError, ValueError) as error:
        raise BadUtterance(f"not a readable audio file (WAV, FLAC, MP3 or Ogg): {clip.path}") from error


def _read(file: soundfile.SoundFile, count: int) -> np.ndarray:
    if file.subtype == "PCM_16":  # the same numbers, but numpy converts them several times as fast as libsndfile
        return np.multiply(file.read(count, dtype="int16", always_2d=True), 2.0**-15, dtype=np.float32)
    return file.read(count, dtype="float32", always_2d=True)


def _span(clip: Clip, file: soundfile.SoundFile) -> tuple[int, int]:
    length = file.frames / file.samplerate
    # Segment files often round their last end up.
    if clip.start > length or (clip.end or 0) > length + 0.5:
        raise BadUtterance(f"the span {clip.start} to {clip.end} s is outside the {length:.2f} s of {clip.path}")
    last = file.frames if clip.end is None else min(file.frames, round(clip.end * file.samplerate))
    return round(clip.start * file.samplerate), last


def _is_cut_short(file: soundfile.SoundFile) -> bool:
    """libsndfile reads what is left of a truncated WAV or Ogg without an error, but notes it in its log."""
    if "lacks an end-of-stream bit" in file.extra_info and "Junk after the last page" in file.extra_info:
        return True
    sizes = re.search(r"data\s*: (\d+) \(should be (\d+)\)", file.extra_info)
    return sizes is not None and int(sizes[2]) + 1024 < int(sizes[1]) < _UNKNOWN_SIZE
