"""Finds where a clip has speech, by its loudness alone."""

import numpy as np

_FRAME_SECONDS = 0.02
_SPEECH_LEVEL = 0.1  # of the loudest frame; speech starts and ends where it passes this
_SHORTEST_PAUSE_SECONDS = 0.5  # a shorter one may lie within a phrase
_MARGIN_SECONDS = 0.1  # for soft consonants at the edges


def speech_bounds(samples: np.ndarray, rate: int) -> tuple[float, float]:
    """Return the seconds at which the speech in a clip starts and ends. A clip without a quiet edge counts whole."""
    levels = _frame_levels(samples, rate)
    loud = np.flatnonzero(levels >= _SPEECH_LEVEL * levels.max())
    start = loud[0] * _FRAME_SECONDS - _MARGIN_SECONDS
    end = (loud[-1] + 1) * _FRAME_SECONDS + _MARGIN_SECONDS
    return max(0.0, float(start)), min(len(samples) / rate, float(end))


def split_at_pauses(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Cut a clip in the middle of each pause between stretches of speech. No sample is lost."""
    levels = _frame_levels(samples, rate)
    loud = np.flatnonzero(levels >= _SPEECH_LEVEL * levels.max())
    is_pause = np.diff(loud) * _FRAME_SECONDS > _SHORTEST_PAUSE_SECONDS
    middles = (loud[:-1][is_pause] + loud[1:][is_pause] + 1) // 2
    return np.split(samples, middles * round(_FRAME_SECONDS * rate))


def loudest_level(samples: np.ndarray, rate: int) -> float:
    """Return the root mean square of the clip's loudest 20 ms."""
    return float(_frame_levels(samples, rate).max())


def _frame_levels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the root mean square of each 20 ms of the clip. There is at least one."""
    frame = round(_FRAME_SECONDS * rate)
    padded = np.pad(samples, (0, frame - len(samples) % frame))
    return np.sqrt(np.square(padded.reshape(-1, frame), dtype=np.float64).mean(axis=1))
