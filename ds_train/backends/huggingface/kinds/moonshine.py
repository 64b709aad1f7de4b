"""Moonshine: an encoder-decoder that takes a waveform of any length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSpeechSeq2Seq

from ds_train.backends.huggingface.batches import Inputs
from ds_train.backends.huggingface.kind import Kind, Loss, token_loss
from ds_train.backends.huggingface.kind_files import greedy_generation
from ds_train.config.recipe import Recipe
from ds_train.speech.audio.clips import BadUtterance


class Moonshine(Kind):
    """Moonshine. Its labels are the text and the end token."""

    model_types = ("moonshine",)
    auto_class = AutoModelForSpeechSeq2Seq
    learning_rate = 2e-5

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        config = self.module.config
        self.module.generation_config = greedy_generation(
            self.folder, config, max_length=config.max_position_embeddings
        )

    def example(self, samples: np.ndarray, text: str, language: str) -> Inputs:
        """Return the waveform, the decoder's input and the labels."""
        config = self.module.config
        tokens = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        ids = torch.tensor([[config.decoder_start_token_id, *tokens, config.eos_token_id]])
        if ids.shape[1] > config.max_position_embeddings:
            raise BadUtterance(f"over the decoder's limit of {config.max_position_embeddings} tokens")
        return self.features(samples) | {"decoder_input_ids": ids[:, :-1], "labels": ids[:, 1:]}

    def loss(self, forward: Callable[..., Any], /, **batch: Any) -> Loss:
        """Return the mean cross-entropy of the labels."""
        labels = batch.pop("labels")
        return token_loss(forward(**batch, use_cache=False).logits, labels)

    def decode(self, clips: Sequence[np.ndarray], languages: Sequence[str]) -> list[str]:
        """Return the clip's text, from greedy search."""
        (samples,) = clips
        tokens = self.module.generate(**self.on_device(self.features(samples)))
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
