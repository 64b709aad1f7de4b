"""Loads utterances for a `Kind` of model, which turns each one's samples and text into its own inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ds_train.backends.huggingface.batches import Inputs
from ds_train.config.settings import DataSettings
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.dataset import AudioDataset


class ClipDataset(AudioDataset):
    """A corpus in any format, in which each utterance is one training example."""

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
        super().__init__(index, settings, rate)
        self._example = example
        self._batch = batch

    def load(self, row: int) -> Inputs:
        """Return the row's features, after any augmentation, and its labels."""
        return self._example(super().load(row), self.text(row), self.language(row))

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Pad the utterances' inputs, to make one batch."""
        return self._batch(items)

    def verify(self, row: int) -> None:
        """Raise BadUtterance if the row's audio is unreadable, or its text does not fit the model."""
        self._example(self.samples(row), self.text(row), self.language(row))
