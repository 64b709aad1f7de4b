"""Counts the utterances without speech to learn from: empty targets, digital silence, and channels that cancel."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from ds_train.data.corpus import Corpus
from ds_train.speech.audio.clips import BadUtterance, Clip, is_url
from ds_train.speech.audio.reading import describe, read_audio
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_TEXTS_SAMPLED = 5000
_CLIPS_SAMPLED = 200
_CLIPS_SAMPLED_IN_VALIDATION = 50
_URLS_SAMPLED = 20
_SILENT_RANGE = 2.5 / 2**15  # silence may still vary in the lowest of 16 bits
_POWER_LEFT_BY_CANCELLING = 1e-3

_EMPTY = "have an empty target"
_SILENT = "are digital silence"
_CANCELLED = "have channels that cancel when they are mixed"
_ADVICE = {
    _EMPTY: "Check the text's column (dataset_conf.columns.target). Give a set of noise a lower repeat factor.",
    _SILENT: "Check the audio files, and the channel if the corpus names one.",
    _CANCELLED: "Choose one channel, with a column `channel` that holds 0 or 1.",
}


@dataclass(frozen=True)
class _Finding:
    """How many of the sampled utterances have one fault. `str()` gives the message for the user."""

    fault: str
    count: int
    sampled: int
    total: int
    example: str

    def __str__(self) -> str:
        sampled = " sampled" if self.sampled < self.total else ""
        return f"{self.count:,} of {self.sampled:,}{sampled} utterances {self.fault}, such as {self.example}"


def check_training_data(corpus: Corpus[SpeechDataset], seed: int) -> None:
    """Warn of empty targets, silent audio and channels that cancel, in a sample of the first epoch.

    Raise a UserError if such utterances are more than half of the sample.
    """
    epoch_ids = np.concatenate([corpus.slice_ids(seed, 0, data_slice) for data_slice in range(corpus.slices)])
    findings = _count_faults(corpus, epoch_ids, _CLIPS_SAMPLED)
    if sum(finding.count / finding.sampled for finding in findings) > 0.5:
        lines = [f"{finding}. {_ADVICE[finding.fault]}" for finding in findings]
        raise UserError("\n  ".join([f"{corpus.name}: most of the training data would teach no speech.", *lines]))
    for finding in findings:
        log.warning(f"{corpus.name}: {finding}")


def log_validation_faults(corpus: Corpus[SpeechDataset]) -> None:
    """Log how many sampled utterances have an empty target, silent audio or channels that cancel.

    This is never an error, because a set of silence measures how much a model hallucinates.
    """
    for finding in _count_faults(corpus, corpus.usable_ids(), _CLIPS_SAMPLED_IN_VALIDATION):
        log.info(f"{corpus.name}: {finding}")


def _count_faults(corpus: Corpus[SpeechDataset], ids: np.ndarray, max_clips: int) -> list[_Finding]:
    """Sample the utterances, and return a list with one `_Finding` for each kind of fault found.

    The faults are an empty target, silent audio and channels that cancel. Each utterance counts under at most one.
    """
    texts = _sample(ids, _TEXTS_SAMPLED)
    faults = [(_EMPTY, item_id) for item_id in texts if _has_empty_text(*corpus.find(item_id))]

    clips = {item_id: _clip_with_text(*corpus.find(item_id)) for item_id in _sample(ids, max_clips)}
    has_urls = any(clip and is_url(clip.path) for clip in clips.values())
    audio_ids = _sample(ids, max_clips)
    if has_urls:
        audio_ids = _sample(np.array(audio_ids), _URLS_SAMPLED)
    for item_id in audio_ids:
        clip = clips[item_id]
        if clip and (fault := _fault_of_audio(clip)):
            faults.append((fault, item_id))

    first_ids = dict(reversed(faults))
    return [
        _Finding(
            fault, count, len(texts if fault == _EMPTY else audio_ids), len(ids), str(corpus.location(first_ids[fault]))
        )
        for fault, count in Counter(fault for fault, _ in faults).items()
    ]


def _sample(ids: np.ndarray, count: int) -> list[int]:
    """Return `count` of the ids, drawn at random with a fixed seed, or all of them if there are no more.

    Evenly spaced ids could mislead, because every second row may be the silent side of a call.
    """
    if len(ids) <= count:
        return ids.tolist()
    return np.sort(np.random.default_rng(0).choice(ids, count, replace=False)).tolist()


def _has_empty_text(dataset: SpeechDataset, row: int) -> bool:
    """Return whether the row's transcript is blank. For a user's dataset class this is always False."""
    return dataset.is_read_as_listed and not dataset.text(row).strip()


def _clip_with_text(dataset: SpeechDataset, row: int) -> Clip | None:
    """Return the row's clip, or None if its transcript is blank or a user's dataset class reads it."""
    if not dataset.is_read_as_listed or _has_empty_text(dataset, row):
        return None
    return dataset.clip(row)


def _fault_of_audio(clip: Clip) -> str | None:
    """Return a phrase that says that the audio is silent or its channels cancel, or None if fine or unreadable."""
    try:
        rate, channels = describe(clip)
        samples = read_audio(clip, rate)
        if channels > 1 and clip.channel is None:
            first = read_audio(structs.replace(clip, channel=0), rate)
            if np.ptp(first) > _SILENT_RANGE and samples.var() < _POWER_LEFT_BY_CANCELLING * first.var():
                return _CANCELLED
    except BadUtterance:  # it is counted as unreadable
        return None
    return _SILENT if np.ptp(samples) <= _SILENT_RANGE else None
