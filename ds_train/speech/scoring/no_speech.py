"""The rule by which `transcribe` skips a window of Whisper's, which writes something even for silence.

A window is skipped if the model gives "no speech" a high probability, unless it is also sure of the text.
"""

import numpy as np

from ds_train.speech.audio.activity import is_word_like

PROBABILITY = 0.6  # of "no speech", above which a window may be skipped
LOG_PROBABILITY = -0.5  # the mean for the text's tokens, above which the model is sure

_BRIEF_SECONDS = 1.5


def is_spared(samples: np.ndarray, rate: int, window_samples: int) -> bool:
    """Return whether a clip fits one window, and what stands out in it lasts about as long as a word.

    The rule would lose one in five clips of a single word.
    """
    return len(samples) <= window_samples and is_word_like(samples, rate, _BRIEF_SECONDS)
