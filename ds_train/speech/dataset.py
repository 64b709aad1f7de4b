"""A dataset of utterances: the part that all back ends share, and the part that each provides.

Hashes a little of a corpus's audio, to tell apart copies with the same texts, such as a clean and a noisy one.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import Filter, Location
from ds_train.speech.audio.clips import BadUtterance, Clip, is_url
from ds_train.speech.audio.reading import read_audio
from ds_train.speech.augmentation import Augmentation
from ds_train.speech.corpus.index import ManifestIndex

_QUANTILES = (0.25, 0.5, 0.75)
_MOST_KEYS_COMPARED = 5000
_RATE = 16000


class Index(Protocol):
    """Each utterance's lengths, and where it is listed. Usually this is a `ManifestIndex`."""

    path: Path
    fingerprint: str
    contents_fingerprint: str  # the same for the same utterances, in any order and in any folder
    source_len: np.ndarray
    target_len: np.ndarray
    audio_len: np.ndarray  # in frames of 10 ms; a chat's `source_len` counts its text too
    boundaries: list[int]

    def location(self, row: int) -> Location: ...

    def fields(self, row: int) -> Mapping[str, str]:
        """What else the corpus says of the utterance, such as its speaker."""


class SpeechDataset(ABC):
    """A `data.dataset.Dataset` over an index. A back end adds how its model wants utterances loaded and batched."""

    augmentation: Augmentation | None = None  # start-up gives training sets one, and `load` applies it to the samples
    is_read_as_listed = True  # False for a user's class, which may make anything of a row's audio and text

    def __init__(self, index: Index, filters: list[Filter]) -> None:
        self.index = index
        self.manifests = index if isinstance(index, ManifestIndex) else None  # None: a user's class reads the files
        self.name = str(index.path)
        self.fingerprint = index.fingerprint
        self.former_fingerprint = index.fingerprint
        self.contents_fingerprint: str = index.contents_fingerprint
        self.source_len = index.source_len
        self.target_len = index.target_len
        self.boundaries = index.boundaries
        self.filters = filters

    def __len__(self) -> int:
        return len(self.source_len)

    def location(self, row: int) -> Location:
        return self.index.location(row)

    def dropped(self) -> Iterator[LeftOut]:
        """Yield the rows of the corpus's files that give no utterance, such as a text without audio."""
        if self.manifests is not None:
            for key, file, line, reason in self.manifests.dropped():
                yield LeftOut(Location(key, file, line or None), reason)

    @abstractmethod
    def text(self, row: int) -> str:
        """The transcript that the model is trained on, and scored against. It need not be the index's."""

    def targets(self, row: int) -> list[str]:
        """Each text that the tokenizer is given for this utterance."""
        return [self.text(row)]

    @abstractmethod
    def clip(self, row: int) -> Clip | None:
        """The audio that `load` reads, if that is known."""

    @abstractmethod
    def load(self, row: int) -> Any:
        """One utterance's features and labels. Raises `BadUtterance` for one that cannot be used."""

    @abstractmethod
    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Loaded utterances as the model's keyword arguments."""

    @abstractmethod
    def verify(self, row: int) -> None:
        """Raise what `load` would for the text or the audio, without computing features. For `ds-train check`."""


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
