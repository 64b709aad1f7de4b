"""Finds where a clip has speech, by its loudness alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FRAME_SECONDS = 0.02
_SPEECH_LEVEL = 0.1  # of the loudest frame; speech starts and ends where it passes this
_SHORTEST_PAUSE_SECONDS = 0.4  # a shorter one may lie within a phrase
_MARGIN_SECONDS = 0.1  # for soft consonants at the edges
_SHARE_OF_THE_SOUND = 0.55  # the rest of an ordinary sentence's sound is breaths and echo

_FRAMES_AVERAGED = 5
_SHARE_OF_BACKGROUND = 0.1  # at least this much of a clip is taken to have no speech
_OVER_THE_BACKGROUND = 2.5  # 8 dB
_SOUND_LEVELS = (0.01, 0.4)  # of the loudest frame; the level that counts as sound lies between these
_SHORTEST_WORD_SECONDS = 0.16

_SILENT_PEAK = 1e-4  # about three steps of 16-bit audio
_SHORTEST_STEADY_SECONDS = 1.0  # one short syllable, trimmed closely, may be steady too
_BAND_EDGES_HZ = (100, 500, 1000, 1500, 2200, 3000, 4000)
_SMOOTHED_FRAMES = 10
_STEADY_BLOCK_SECONDS = 5
_STEADY_DECIBELS = 5.0
_POWER_IN_A_TONE = 0.99


def speech_bounds(samples: np.ndarray, rate: int) -> tuple[float, float]:
    """Return the seconds at which the speech in one utterance starts and ends. Without a quiet edge, all counts."""
    levels = _frame_levels(samples, rate)
    return _bounds(levels >= _SPEECH_LEVEL * levels.max(), len(samples) / rate)


def utterance_bounds(samples: np.ndarray, rate: int) -> tuple[float, float]:
    """Return the seconds between which all of an utterance's words lie.

    If the loud part is only a fraction of the sound, it may be a bump or the louder of two speakers, so all counts.
    """
    speech, sound = speech_bounds(samples, rate), sound_bounds(samples, rate)
    return speech if speech[1] - speech[0] >= _SHARE_OF_THE_SOUND * (sound[1] - sound[0]) else sound


def is_word_like(samples: np.ndarray, rate: int, longest: float) -> bool:
    """Return whether what stands out in a clip lasts under `longest` seconds, and longer than a click."""
    spans = [end - start for start, end in (speech_bounds(samples, rate), sound_bounds(samples, rate))]
    return min(spans) < longest and _has_sound(samples, rate).sum() * _FRAME_SECONDS >= _SHORTEST_WORD_SECONDS


def sound_bounds(samples: np.ndarray, rate: int) -> tuple[float, float]:
    """Return the seconds at which a clip first and last rises above its background. A soft speaker counts too."""
    return _bounds(_has_sound(samples, rate), len(samples) / rate)


def find_sounds(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the start and the end, in seconds, of each stretch that rises above the background: one or more."""
    edges = np.flatnonzero(np.diff(_has_sound(samples, rate), prepend=False, append=False))
    return (edges * _FRAME_SECONDS).clip(max=len(samples) / rate).reshape(-1, 2)


def split_at_pauses(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Cut a clip in the middle of each pause between stretches of speech. No sample is lost."""
    pauses = find_sounds(samples, rate).flatten()[1:-1].reshape(-1, 2)
    middles = [(start + end) / 2 for start, end in pauses if end - start > _SHORTEST_PAUSE_SECONDS]
    return np.split(samples, [round(seconds * rate) for seconds in middles])


def split_off_steady(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Cut a recording so that each long stretch of silence or steady noise is a part of its own. No sample is lost."""
    block = _STEADY_BLOCK_SECONDS * rate
    margin = rate // 2  # stays with the speech on either side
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

    It must be much quieter than that. Because it might hold a distant speaker, a long gap must also be steady, and a
    short one must not rise above the background for as long as a word takes.
    """
    if _frame_levels(gap, rate).max() > _SPEECH_LEVEL * _frame_levels(speech, rate).max():
        return False
    if len(gap) >= _SHORTEST_STEADY_SECONDS * rate:
        return is_steady(gap, rate)
    frames = int(len(gap) / rate / _FRAME_SECONDS) - _FRAMES_AVERAGED // 2  # without those that the speech blurs into
    with_sound = _has_sound(np.concatenate([gap, speech]), rate)[: max(frames, 0)].sum()
    return bool(with_sound * _FRAME_SECONDS < _SHORTEST_WORD_SECONDS)


def _bounds(is_loud: np.ndarray, seconds: float) -> tuple[float, float]:
    """Return the seconds just before the first loud frame and just after the last, within a clip of this length."""
    loud = np.flatnonzero(is_loud)
    start = loud[0] * _FRAME_SECONDS - _MARGIN_SECONDS
    end = (loud[-1] + 1) * _FRAME_SECONDS + _MARGIN_SECONDS
    return max(0.0, float(start)), min(seconds, float(end))


def _has_sound(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return, for each 20 ms of the clip, whether it is clearly louder than the background. At least one is."""
    power = np.pad(np.square(_frame_levels(samples, rate)), _FRAMES_AVERAGED // 2, mode="edge")
    levels = np.sqrt(sliding_window_view(power, _FRAMES_AVERAGED).mean(axis=1))
    lowest, highest = np.multiply(_SOUND_LEVELS, levels.max())
    return levels >= np.clip(_OVER_THE_BACKGROUND * np.quantile(levels, _SHARE_OF_BACKGROUND), lowest, highest)


def _frame_levels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the root mean square of each 20 ms of the clip. There is at least one."""
    frame = round(_FRAME_SECONDS * rate)
    padded = np.pad(samples, (0, frame - len(samples) % frame))
    return np.sqrt(np.square(padded.reshape(-1, frame), dtype=np.float64).mean(axis=1))
