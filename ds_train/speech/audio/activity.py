"""Finds where a clip has speech, by its loudness alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FRAME_SECONDS = 0.02
_SPEECH_LEVEL = 0.1  # of the loudest frame; speech starts and ends where it passes this
_SHORTEST_PAUSE_SECONDS = 0.5  # a shorter one may lie within a phrase
_MARGIN_SECONDS = 0.1  # for soft consonants at the edges

_SILENT_PEAK = 1e-4  # about three steps of 16-bit audio
_SHORTEST_STEADY_SECONDS = 1.0  # one short syllable, trimmed closely, may be steady too
_BAND_EDGES_HZ = (100, 500, 1000, 1500, 2200, 3000, 4000)
_SMOOTHED_FRAMES = 10
_STEADY_BLOCK_SECONDS = 5
_STEADY_DECIBELS = 5.0
_POWER_IN_A_TONE = 0.99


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
    is_cut = np.diff(loud) * _FRAME_SECONDS > _SHORTEST_PAUSE_SECONDS
    middles = (loud[:-1][is_cut] + loud[1:][is_cut] + 1) // 2
    return np.split(samples, middles * round(_FRAME_SECONDS * rate))


def split_off_steady(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Cut a recording so that each long stretch of silence or steady noise is a part of its own. No sample is lost."""
    block = _STEADY_BLOCK_SECONDS * rate
    margin = round(_SHORTEST_PAUSE_SECONDS * rate)  # stays with the speech on either side
    steady = [is_steady(samples[first : first + block], rate) for first in range(0, len(samples) - block + 1, block)]
    cuts = []
    for edge in np.flatnonzero(np.diff([False, *steady, False])).tolist():
        begins = edge < len(steady) and steady[edge]
        cuts.append(edge * block + (margin if begins else -margin))
    if steady and steady[0]:  # no speech lies before it
        del cuts[0]
    if steady and steady[-1] and is_steady(samples[-block:], rate):
        del cuts[-1]
    return np.split(samples, cuts)


def is_steady(samples: np.ndarray, rate: int) -> bool:
    """Return whether a clip is silence or an unchanging noise, such as hiss or mains hum, and so cannot hold speech.

    Even under loud noise, speech makes some band of frequencies rise well above its usual level. A pure tone,
    such as a beep, does not count as noise, because a model may have been taught a word for it.
    """
    if np.abs(samples).max() <= _SILENT_PEAK:
        return True
    if len(samples) < _SHORTEST_STEADY_SECONDS * rate:
        return False
    frame = round(_FRAME_SECONDS * rate)
    frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
    power = np.abs(np.fft.rfft(frames * np.hanning(frame).astype(np.float32))) ** 2
    edges = [round(hertz * _FRAME_SECONDS) for hertz in _BAND_EDGES_HZ]
    spectrum = power.mean(axis=0)
    peak = int(spectrum.argmax())
    if peak > edges[0] and spectrum[peak - 2 : peak + 3].sum() > _POWER_IN_A_TONE * spectrum.sum():
        return False
    bands = np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)
    levels = sliding_window_view(bands, _SMOOTHED_FRAMES, axis=0).mean(axis=-1) + _SILENT_PEAK**2 * frame
    return bool((levels.max(axis=0) < np.quantile(levels, 0.25, axis=0) * 10 ** (_STEADY_DECIBELS / 10)).all())


def is_pause(gap: np.ndarray, speech: np.ndarray, rate: int) -> bool:
    """Return whether the audio in a gap is surely no speech, judged beside an utterance of the same recording.

    It must be much quieter than that. A long gap must also be steady, because it might hold a distant speaker.
    """
    is_quiet = _frame_levels(gap, rate).max() <= _SPEECH_LEVEL * _frame_levels(speech, rate).max()
    return bool(is_quiet) and (len(gap) < _SHORTEST_STEADY_SECONDS * rate or is_steady(gap, rate))


def _frame_levels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the root mean square of each 20 ms of the clip. There is at least one."""
    frame = round(_FRAME_SECONDS * rate)
    padded = np.pad(samples, (0, frame - len(samples) % frame))
    return np.sqrt(np.square(padded.reshape(-1, frame), dtype=np.float64).mean(axis=1))
