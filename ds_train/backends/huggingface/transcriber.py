"""Decodes with a `Kind` of model. A recording that is longer than the window is cut at its quiet points."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ds_train.backends.huggingface.dataset import ClipDataset
from ds_train.data.corpus import Corpus
from ds_train.metrics.alignment import join_pieces
from ds_train.model import meta_device
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.speech.scoring.decoding import NO_HINTS, Hints

WINDOW_SECONDS = 30.0


@dataclass
class ClipTranscriber:
    """A `TorchTranscriber` for a network whose `decode` takes clips and their languages, and returns their texts."""

    module: Any
    decode: Callable[[Sequence[np.ndarray], Sequence[str]], list[str]]
    rate: int
    device: torch.device
    batch_size: int

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy the weights into the model, and prepare it for decoding."""
        meta_device.fill(self.module, weights, self.device)
        self.module.to(self.device).eval()

    def unload(self) -> None:
        """Free the memory of the model's weights."""
        meta_device.drop_weights(self.module)

    def decoding_choices(self, corpus: Corpus) -> str:
        """Return an empty string, because tuning changes no decoding setting."""
        return ""

    def transcribe(self, corpus: Corpus[ClipDataset], ids: Sequence[int]) -> dict[int, str]:
        """Return the hypothesis for each utterance id. Utterances that cannot be read are left out."""
        clips, languages = {}, []
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            with suppress(BadUtterance):
                clips[item_id] = dataset.samples(row)
                languages.append(dataset.language(row))
        return dict(zip(clips, self._transcribe(list(clips.values()), languages), strict=True))

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return one hypothesis for each array of samples."""
        return self._transcribe(clips, [hints.language] * len(clips))

    @torch.no_grad()
    def _transcribe(self, clips: Sequence[np.ndarray], languages: Sequence[str]) -> list[str]:
        """Decode the windows of all the clips in batches, and return each clip's joined text."""
        windows = [
            (number, window)
            for number, samples in enumerate(clips)
            for window in cut_into_windows([samples], self.rate, WINDOW_SECONDS)
        ]
        pieces: list[list[str]] = [[] for _ in clips]
        for first in range(0, len(windows), self.batch_size):
            numbers, batch = zip(*windows[first : first + self.batch_size], strict=True)
            for number, text in zip(numbers, self.decode(batch, [languages[each] for each in numbers]), strict=True):
                pieces[number].append(text)
        return [join_pieces(texts) for texts in pieces]
