"""A dataset of utterances: the part that all back ends share, and the part that each provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import Filter, Location
from ds_train.speech.augmentation import Augmentation
from ds_train.speech.clips import Clip
from ds_train.speech.index import ManifestIndex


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
