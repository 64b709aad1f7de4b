"""Cuts a long recording at its quietest points, into windows that are short enough for a model."""

from collections.abc import Iterable, Iterator

import numpy as np

from ds_train.speech.audio.activity import find_sounds, is_steady

_SECONDS_WITH_ONE_BACKGROUND = 30
_PAUSE_SECONDS = 0.2  # loudness is averaged over this, so that the gap before a plosive does not count as a pause
_STEP_SECONDS = 0.01


def cut_into_windows(blocks: Iterable[np.ndarray], rate: int, seconds: float) -> Iterator[np.ndarray]:
    """Join the blocks of a recording, and yield it again in windows of at most `seconds`, cut at quiet points.

    No sample is lost, and no cut leaves a window shorter than a quarter of `seconds`.
    """
    longest = round(seconds * rate)
    waiting = [np.empty(0, np.float32)]
    count = 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        while count > 2 * longest:
            piece, rest = _cut(np.concatenate(waiting), rate, longest)
            yield piece
            waiting = [rest]
            count = len(rest)

    rest = np.concatenate(waiting)
    while len(rest) > longest:
        piece, rest = _cut(rest, rate, longest)
        yield piece
    yield rest


def find_all_sounds(blocks: Iterable[np.ndarray], rate: int) -> tuple[np.ndarray, float]:
    """Return the start and the end of each stretch of sound in a recording of any length, and its duration.

    The background is measured anew in each window, so it may change along the recording.
    """
    sounds = [np.empty((0, 2))]
    count = 0
    for window in cut_into_windows(blocks, rate, _SECONDS_WITH_ONE_BACKGROUND):
        if len(window) and not is_steady(window, rate):
            sounds.append(count / rate + find_sounds(window, rate))
        count += len(window)
    return np.concatenate(sounds), count / rate


def _cut(samples: np.ndarray, rate: int, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the samples in two at a quiet point, with at most `longest` samples in the first part."""
    shortest = longest // 4
    latest = min(longest, len(samples) - shortest)
    place = shortest + quietest(samples[shortest:latest], rate)
    return samples[:place], samples[place:]


def quietest(samples: np.ndarray, rate: int) -> int:
    """Return the index of the sample in the middle of the quietest 0.2 s. On a tie the last one wins."""
    step = round(_STEP_SECONDS * rate)
    steps = samples[: len(samples) // step * step].reshape(-1, step)
    power = np.square(steps, dtype=np.float64).mean(axis=1)
    width = min(round(_PAUSE_SECONDS / _STEP_SECONDS), len(power))
    loudness = np.convolve(power, np.ones(width), mode="valid")
    first_step = np.flatnonzero(loudness == loudness.min())[-1]
    return int(first_step + width // 2) * step
