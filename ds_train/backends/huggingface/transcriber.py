"""Decodes with transformers' `generate`, as a user of the tuned model would."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ds_train.backends.huggingface.dataset import WhisperDataset
from ds_train.backends.huggingface.generation import CHANGES_KEY, Generation
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.config.inheriting import without_keys
from ds_train.data.corpus import Corpus
from ds_train.model import meta_device
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.scoring.subtitles import Cue

# Language labels that count as standard, besides Whisper's own codes and names. Runs store `decoding_choices`,
# which leaves standard labels out, so this list must not change.
_OTHER_STANDARD_LABELS = ("cmn", "eng", "yue", "cantonese", "zh-hk")


class WhisperTranscriber:
    """A `Transcriber`. A clip that is longer than the window is decoded whole, window after window."""

    def __init__(
        self, model: Any, prompts: Prompts, decoding: Generation, device: torch.device, batch_size: int
    ) -> None:
        """Wrap a model for decoding.

        `decoding` holds the settings that the model's users get, including the default language.
        """
        self.device = device
        self.batch_size = batch_size
        self.rate: int = prompts.feature_extractor.sampling_rate
        self._model = model
        self._prompts = prompts
        self._decoding = decoding

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy the weights into the model, and prepare it for decoding.

        A run's initial weights are decoded with the base model's settings, so that their score is fair.
        """
        settings = self._prompts.generation if are_initial else self._decoding
        self._model.generation_config = GenerationConfig(**without_keys(settings, ["language", "task"]))
        meta_device.fill(self._model, weights, self.device)
        self._model.to(self.device)
        self._model.eval()

    def unload(self) -> None:
        """Free the memory of the model's weights."""
        meta_device.drop_weights(self._model)

    def decoding_choices(self, corpus: Corpus) -> str:
        """Return a string that lists the decoding settings that tuning changed, and the languages that are inferred."""
        languages = {choice for dataset in corpus.datasets for choice in self._language_choices(dataset)}
        return "; ".join([*self._decoding[CHANGES_KEY], *sorted(languages)])

    def transcribe(self, corpus: Corpus[WhisperDataset], ids: Sequence[int]) -> dict[int, str]:
        """Return the hypothesis for each utterance id. Utterances that cannot be read are left out."""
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
        """Return one hypothesis for each array of samples, decoded in the default language."""
        texts = self._transcribe(dict(enumerate(clips)), self._decoding.get("language") or self._prompts.language)
        return [texts[number] for number in range(len(clips))]

    def transcribe_with_times(self, clips: Sequence[np.ndarray]) -> list[list[Cue]]:
        """Return the segments between Whisper's timestamps for each array of samples, in the default language."""
        language = self._decoding.get("language") or self._prompts.language
        decode = partial(self._prompts.tokenizer.decode, skip_special_tokens=True)
        results = []
        for samples in clips:
            inputs = self._inputs([samples], language, is_long=len(samples) > self._prompts.feature_extractor.n_samples)
            (segments,) = self._model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
            results.append([Cue(float(each["start"]), float(each["end"]), decode(each["tokens"])) for each in segments])
        return results

    def _language_choices(self, dataset: WhisperDataset) -> Iterator[str]:
        """Yield a description of how each non-standard or missing language label of the dataset is interpreted."""
        prompts = self._prompts
        has_no_default = prompts.is_multilingual and prompts.language is None
        for labels in dataset.label_counts:
            tag = dataset.language_for(labels)
            if labels and not (prompts.tag_of(labels[:1]) and _is_standard_label(labels[0], tag)):
                yield f"{labels[0]} is {tag}"
            elif not labels and has_no_default and (tag or "language" in prompts.generation):
                yield f"lines without a language are {tag or 'detected'}"

    def _transcribe(self, clips: dict[int, np.ndarray], language: str | None) -> dict[int, str]:
        """Transcribe clips of one language, and return the texts by clip id.

        Short clips are decoded as one batch, and clips longer than the window one at a time.
        """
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
        """Compute the clips' features, run `generate`, and return one text for each clip."""
        options: dict[str, Any] = {"return_timestamps": is_long}
        if not is_long and self._prompts.added_ids - set(self._model.generation_config.suppress_tokens or ()):
            # Two added tokens in a row would be read as the timestamps that end a segment, and cut the text.
            options["force_unique_generate_call"] = True
        tokens = self._model.generate(**self._inputs(clips, language, is_long=is_long), **options)
        texts = self._prompts.tokenizer.batch_decode(tokens.cpu(), skip_special_tokens=True)
        return [text.strip() for text in texts]

    def _inputs(self, clips: list[np.ndarray], language: str | None, *, is_long: bool) -> dict[str, Any]:
        """Return the arguments of `generate` that hold the clips' features, the language and the task."""
        extractor = self._prompts.feature_extractor
        features = extractor(
            clips,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        prompt = {"language": language, "task": self._decoding["task"]} if self._prompts.is_multilingual else {}
        return {**features.to(self.device), **prompt}


def _is_standard_label(label: str, tag: str | None) -> bool:
    """Return whether the label is Whisper's own code or name for the tag, perhaps with a region after it."""
    name = label.strip("<|> ").lower().replace("_", "-")
    return name in _OTHER_STANDARD_LABELS or tag in (
        f"<|{TO_LANGUAGE_CODE.get(name)}|>",
        f"<|{re.split('[- ]', name)[0]}|>",
    )
