"""Decodes with transformers' `generate`, as a user of the tuned model would."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ds_train.backends.huggingface.dataset import WhisperDataset
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.data.corpus import Corpus
from ds_train.model import hollow
from ds_train.speech.clips import BadUtterance


class WhisperTranscriber:
    """A `Transcriber`. A clip that is longer than the window is decoded whole, window after window."""

    def __init__(self, model: Any, prompts: Prompts, device: torch.device, batch_size: int) -> None:
        self.device = device
        self.batch_size = batch_size
        self.rate: int = prompts.feature_extractor.sampling_rate
        self._model = model
        self._prompts = prompts

    def load(self, weights: Iterable[tuple[str, Any]]) -> None:
        hollow.fill(self._model, weights, self.device)
        self._model.to(self.device)
        self._model.eval()

    def unload(self) -> None:
        hollow.hollow_out(self._model)

    def decoding_choices(self, corpus: Corpus) -> str:
        return ""

    def transcribe(self, corpus: Corpus[WhisperDataset], ids: Sequence[int]) -> dict[int, str]:
        by_language: dict[str | None, dict[int, np.ndarray]] = defaultdict(dict)
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            with suppress(BadUtterance):
                by_language[dataset.language(row)][item_id] = dataset.samples(row)
        texts: dict[int, str] = {}
        for language, clips in by_language.items():
            texts |= self._transcribe(clips, language)
        return texts

    def transcribe_samples(self, clips: Sequence[np.ndarray]) -> list[str]:
        texts = self._transcribe(dict(enumerate(clips)), self._prompts.language_of({}))
        return [texts[number] for number in range(len(clips))]

    def _transcribe(self, clips: dict[int, np.ndarray], language: str | None) -> dict[int, str]:
        texts = {}
        short = {}
        for number, samples in clips.items():
            if len(samples) > self._prompts.feature_extractor.n_samples:
                (texts[number],) = self._generate([samples], language, is_long=True)
            else:
                short[number] = samples
        if short:
            texts.update(zip(short, self._generate(list(short.values()), language, is_long=False), strict=True))
        return texts

    def _generate(self, clips: list[np.ndarray], language: str | None, *, is_long: bool) -> list[str]:
        extractor = self._prompts.feature_extractor
        inputs = extractor(
            clips,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        prompt = self._prompts.for_generate(language)
        tokens = self._model.generate(**inputs.to(self.device), **prompt, return_timestamps=is_long)
        texts = self._prompts.tokenizer.batch_decode(tokens.cpu(), skip_special_tokens=True)
        return [text.strip() for text in texts]
