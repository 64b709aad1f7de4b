"""The base classes of every back end's speech dataset, and the fingerprint of a dataset's audio."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import Filter, Location
from ds_train.data.filters import length_filters
from ds_train.speech.audio.clips import BadUtterance, Clip, is_url
from ds_train.speech.audio.reading import read_audio
from ds_train.speech.augmentation import Augmentation
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.formats.chats import audio_paths
from ds_train.speech.corpus.index import ManifestIndex

_QUANTILES = (0.25, 0.5, 0.75)
_MOST_KEYS_COMPARED = 5000
_RATE = 16000


class Index(Protocol):
    """The lengths of a set's utterances, and where each is listed. Usually this is a `ManifestIndex`."""

    path: Path
    fingerprint: str
    contents_fingerprint: str  # the same for the same utterances, in any order and in any folder
    source_len: np.ndarray
    target_len: np.ndarray
    audio_len: np.ndarray  # in frames of 10 ms; a chat's `source_len` counts its text too
    boundaries: list[int]

    def location(self, row: int) -> Location:
        """Return the utterance's key, and the manifest and line that list it."""

    def fields(self, row: int) -> Mapping[str, str]:
        """Return the utterance's other fields in the corpus, such as its speaker."""


class SpeechDataset(ABC):
    """A `data.dataset.Dataset` of the utterances in an index.

    Each back end has a subclass that loads and batches utterances as its model needs them.
    """

    augmentation: Augmentation | None = None  # set at start-up for training sets; `load` must apply it
    is_read_as_listed = True  # False for a user's class, which may read other audio or text than the row lists

    def __init__(self, index: Index, filters: list[Filter]) -> None:
        self.index = index
        self.manifests = index if isinstance(index, ManifestIndex) else None  # None: a user's class reads the files
        self.name = str(index.path)
        self.fingerprint = index.fingerprint
        self.contents_fingerprint: str = index.contents_fingerprint
        self.source_len = index.source_len
        self.target_len = index.target_len
        self.boundaries = index.boundaries
        self.filters = filters

    def __len__(self) -> int:
        return len(self.source_len)

    def location(self, row: int) -> Location:
        """Return the utterance's key, and the manifest and line that list it."""
        return self.index.location(row)

    def dropped(self) -> Iterator[LeftOut]:
        """Yield the rows of the corpus's files that give no utterance, such as a text without audio."""
        if self.manifests is not None:
            for key, file, line, reason in self.manifests.dropped():
                yield LeftOut(Location(key, file, line or None), reason)

    @abstractmethod
    def text(self, row: int) -> str:
        """Return the transcript that the model is trained on and scored against. It may differ from the index's."""

    def targets(self, row: int) -> list[str]:
        """Return every text that the tokenizer encodes for this utterance."""
        return [self.text(row)]

    @abstractmethod
    def clip(self, row: int) -> Clip | None:
        """Return the clip that `load` reads, or None if that is not known."""

    @abstractmethod
    def load(self, row: int) -> Any:
        """Return one utterance's features and labels. Raise `BadUtterance` if the utterance cannot be used."""

    @abstractmethod
    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Join loaded utterances into a batch, and return it as the model's keyword arguments."""

    @abstractmethod
    def verify(self, row: int) -> None:
        """Check the text and the audio as `load` does, and raise the same errors, but compute no features.

        `ds-train check` uses this.
        """


class AudioDataset(SpeechDataset):
    """A corpus in any format, whose utterances are loaded as plain samples."""

    index: ManifestIndex

    def __init__(self, index: ManifestIndex, settings: DataSettings, rate: int) -> None:
        super().__init__(index, length_filters(settings, index.source_len, index.target_len))
        self.rate = rate

    def text(self, row: int) -> str:
        """Return the row's transcript."""
        return self.index[row].text

    def clip(self, row: int) -> Clip:
        """Return the file and the span of the row's audio."""
        return self.index.clip(row)

    def language(self, row: int) -> str:
        """Return the language that the row states, as it is written there, or an empty string."""
        return languages.stated_in(self.index.fields(row))

    def samples(self, row: int) -> np.ndarray:
        """Read the row's audio at the model's sample rate."""
        return read_only_clip(self.index, row, self.rate)

    def load(self, row: int) -> Any:
        """Return the row's samples, after any augmentation."""
        samples = self.samples(row)
        return self.augmentation(samples, self.rate) if self.augmentation else samples

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Return the utterances' samples, without padding."""
        return {"samples": items}

    def verify(self, row: int) -> None:
        """Raise BadUtterance if the row's audio is unreadable."""
        self.samples(row)


def read_only_clip(index: ManifestIndex, row: int, rate: int) -> np.ndarray:
    """Read a row's audio. Raise BadUtterance for a chat that names several audio files, or none."""
    chat = index[row].chat
    if chat and len(audio_paths(chat)) != 1:
        raise BadUtterance("this model takes a chat only if it names exactly one audio file")
    return read_audio(index.clip(row), rate)


def fingerprint_of_audio(dataset: SpeechDataset) -> str:
    """Return a hash of the audio samples of up to three utterances.

    It tells apart copies of a corpus with the same texts, such as a clean and a noisy one. The utterances are chosen by
    length and key, so the order of the manifest does not matter. The result is empty if a user's class reads the audio.
    """
    if not dataset.is_read_as_listed:  # the audio that a user's own class reads is not known
        return ""
    digest = hashlib.sha256()
    for length in np.unique(np.quantile(dataset.source_len, _QUANTILES, method="lower")):
        rows = np.flatnonzero(dataset.source_len == length).tolist()
        if len(rows) > _MOST_KEYS_COMPARED:
            continue
        with suppress(BadUtterance):
            clips = {row: dataset.clip(row) for row in _rows_with_first_key(dataset, rows)}
            # A download may fail on one rank alone, and utterances that share a key cannot be put in a fixed order.
            if len(clips) == 1 and (clip := clips.popitem()[1]) and not is_url(clip.path):
                digest.update(read_audio(clip, _RATE).tobytes())
    return digest.hexdigest()


def _rows_with_first_key(dataset: SpeechDataset, rows: list[int]) -> list[int]:
    """Return the rows, among `rows`, that have the alphabetically first utterance key. Keys may repeat."""
    keys = {row: dataset.location(row).key for row in rows}
    first = min(keys.values())
    return [row for row, key in keys.items() if key == first]
