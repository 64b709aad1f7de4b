"""Loads utterances for a `Kind` of model, which turns each one's samples and text into its own inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ds_train.backends.huggingface.batches import Inputs
from ds_train.config.settings import DataSettings
from ds_train.data.filters import length_filters
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import read_audio
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.formats.chats import audio_paths
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.dataset import SpeechDataset


class ClipDataset(SpeechDataset):
    """A corpus in any format, in which each utterance is one training example."""

    index: ManifestIndex

    def __init__(
        self,
        index: ManifestIndex,
        settings: DataSettings,
        rate: int,
        example: Callable[[np.ndarray, str, str], Inputs],
        batch: Callable[[list[Inputs]], Mapping[str, Any]],
    ) -> None:
        """Open the corpus. `example` and `batch` are the methods of `Kind` with those names."""
        check_sample(index, settings.max_bad_fraction)
        super().__init__(index, length_filters(settings, index.source_len, index.target_len))
        self._rate = rate
        self._example = example
        self._batch = batch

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
        return read_only_clip(self.index, row, self._rate)

    def load(self, row: int) -> Inputs:
        """Return the row's features, after any augmentation, and its labels."""
        samples = self.samples(row)
        if self.augmentation:
            samples = self.augmentation(samples, self._rate)
        return self._example(samples, self.text(row), self.language(row))

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Pad the utterances' inputs, to make one batch."""
        return self._batch(items)

    def verify(self, row: int) -> None:
        """Raise BadUtterance if the row's audio is unreadable, or its text does not fit the model."""
        self._example(self.samples(row), self.text(row), self.language(row))


def read_only_clip(index: ManifestIndex, row: int, rate: int) -> np.ndarray:
    """Read a row's audio. Raise BadUtterance for a chat that names several audio files, or none."""
    chat = index[row].chat
    if chat and len(audio_paths(chat)) != 1:
        raise BadUtterance("this model takes a chat only if it names exactly one audio file")
    return read_audio(index.clip(row), rate)
