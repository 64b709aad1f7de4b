"""Hashes a little of a corpus's audio, to tell apart copies with the same texts, such as a clean and a noisy one."""

import hashlib
from contextlib import suppress

import numpy as np

from ds_train.speech.audio import read_audio
from ds_train.speech.clips import BadUtterance, is_url
from ds_train.speech.dataset import SpeechDataset

_QUANTILES = (0.25, 0.5, 0.75)
_MOST_KEYS_COMPARED = 5000
_RATE = 16000


def fingerprint_of_audio(dataset: SpeechDataset) -> str:
    """Hash the samples of up to three utterances. They are chosen by length and key, and so in any order alike."""
    if not dataset.is_read_as_listed:  # a user's own class may take anything for its audio
        return ""
    digest = hashlib.sha256()
    for length in np.unique(np.quantile(dataset.source_len, _QUANTILES, method="lower")):
        rows = np.flatnonzero(dataset.source_len == length).tolist()
        if len(rows) > _MOST_KEYS_COMPARED:
            continue
        with suppress(BadUtterance):
            clips = {row: dataset.clip(row) for row in _with_first_key(dataset, rows)}
            # A download may fail on one rank alone, and utterances with one key have no order among them.
            if len(clips) == 1 and (clip := clips.popitem()[1]) and not is_url(clip.path):
                digest.update(read_audio(clip, _RATE).tobytes())
    return digest.hexdigest()


def _with_first_key(dataset: SpeechDataset, rows: list[int]) -> list[int]:
    keys = {row: dataset.location(row).key for row in rows}
    first = min(keys.values())
    return [row for row, key in keys.items() if key == first]
