"""Models in which an LLM reads the audio within a chat, and answers with the transcript, such as Qwen3-ASR."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import AutoModelForMultimodalLM

from ds_train.backends.huggingface import batches
from ds_train.backends.huggingface.batches import PADDING_LABEL, Inputs
from ds_train.backends.huggingface.dataset import ClipDataset
from ds_train.backends.huggingface.kind import Kind, Loss, token_loss
from ds_train.backends.huggingface.kind_files import greedy_generation
from ds_train.backends.huggingface.model_folder import read_json
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.backends.names import CONFIG
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.dataset import evenly_spaced
from ds_train.model.meta_device import build_on_meta_device
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus import languages as language_codes
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_MAX_NEW_TOKENS = 512
_LINES_SAMPLED = 5000
_HOW_TO_LOAD = """\
import soundfile
import soxr
from transformers import AutoModelForMultimodalLM, AutoProcessor

model, processor = AutoModelForMultimodalLM.from_pretrained("."), AutoProcessor.from_pretrained(".")
channels, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)
samples = soxr.resample(channels.mean(axis=1), rate, processor.feature_extractor.sampling_rate)
inputs = processor.apply_transcription_request(samples{language})
answer = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
print(processor.decode(answer, {decoding}))"""


class SpeechLlm(Kind):
    """A model whose processor has `apply_transcription_request`. Only the answer to that request carries a loss."""

    model_types: ClassVar[tuple[str, ...]] = ("glmasr",)
    auto_class = AutoModelForMultimodalLM
    learning_rate = 2e-5
    encoder_name = "audio_tower"
    decodes_batches = True
    answer_without_language = ""  # how the answer begins if the request names no language
    decode_options: Mapping[str, Any] = {"skip_special_tokens": True}  # with these, the processor gives the bare text

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        generation = greedy_generation(self.folder, self.module.config, max_new_tokens=_MAX_NEW_TOKENS)
        end_ids = np.atleast_1d(generation.eos_token_id or self.tokenizer.eos_token_id).tolist()
        self._end_id = self.tokenizer.eos_token_id if self.tokenizer.eos_token_id in end_ids else end_ids[0]
        generation.update(eos_token_id=end_ids, pad_token_id=self._end_id)
        self.module.generation_config = generation
        self._takes_language = "language" in inspect.signature(self.processor.apply_transcription_request).parameters
        self._codes: dict[str, str | None] = {}

    @classmethod
    def how_to_load(cls, recipe: Recipe) -> str:
        """Return the lines of Python that transcribe a file with `generate`."""
        model = build_on_meta_device(lambda: cls(recipe), lambda built: built.module)
        language = model.language_for("")
        decoding = ", ".join(f"{name}={value!r}" for name, value in cls.decode_options.items())
        return _HOW_TO_LOAD.format(language=f", language={language!r}" if language else "", decoding=decoding)

    def example(self, samples: np.ndarray, text: str, language: str) -> Inputs:
        """Return the request and the answer. A position's label is the next token, if that is part of the answer."""
        inputs = self._request(samples, language)
        answer = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        if self.language_for(language) is None:
            answer[:0] = self.tokenizer.encode(self.answer_without_language, add_special_tokens=False)
        if len(answer) >= _MAX_NEW_TOKENS:
            raise BadUtterance(f"over the decoder's limit of {_MAX_NEW_TOKENS} tokens")
        (request,) = inputs["input_ids"].tolist()
        ids = torch.tensor([request + answer])
        labels = torch.tensor([[PADDING_LABEL] * (len(request) - 1) + [*answer, self._end_id]])
        return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    def batch(self, examples: list[Inputs]) -> Mapping[str, Any]:
        """Return the examples as one batch, whose labels start at the first position that has any."""
        batch = batches.joined(examples)
        first = int((batch["labels"] != PADDING_LABEL).any(dim=0).nonzero()[0])
        return batch | {"labels": batch["labels"][:, first:].contiguous()}

    def loss(self, forward: Callable[..., Any], /, **batch: Any) -> Loss:
        """Return the mean cross-entropy of the answers. Logits take much memory, so the audio's are not computed."""
        labels = batch.pop("labels")
        return token_loss(forward(**batch, use_cache=False, logits_to_keep=labels.shape[1]).logits, labels)

    def decode(self, clips: Sequence[np.ndarray], languages: Sequence[str]) -> list[str]:
        """Return each clip's text, from greedy search."""
        requests = list(map(self._request, clips, languages))
        batch = self.on_device(batches.joined(requests, padded_on_the_left=("input_ids", "attention_mask")))
        answers = self.module.generate(**batch)[:, batch["input_ids"].shape[1] :]
        return [self.processor.decode(answer, **self.decode_options) for answer in answers.tolist()]

    def language_for(self, stated: str) -> str | None:
        """Return the code for the request: of the stated language if the model knows it, or else of the run's."""
        return self._code_of(stated) or self._code_of(self.settings.language or "")

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume, which include the language in the request."""
        language = self._code_of(TransformersSettings.of(recipe).language or "")
        return super().run_defining_settings(recipe) | {"language": language}

    def open_dataset(
        self, path: Path, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> ClipDataset:
        """Open a set, and warn if the model could be told the language of some training lines, but is not."""
        dataset = super().open_dataset(path, settings, training=training, rows=rows)
        if not (training and self._takes_language):
            return dataset
        stated = {dataset.language(row) for row in evenly_spaced(len(dataset), _LINES_SAMPLED)}
        untold = {label or self.settings.language for label in stated if self.language_for(label) is None}
        if untold:
            unknown = ", ".join(repr(label[:40]) for label in sorted(filter(None, untold))[:5])
            cause = f"the model does not know the language {unknown}" if unknown else "some lines name no language"
            advice = "" if unknown else " If you know it, say so, as with ++language=en."
            log.warning(f"{dataset.name}: {cause}, so it learns them without being told one.{advice}")
        return dataset

    def _request(self, samples: np.ndarray, stated: str) -> Inputs:
        """Return the model's inputs for one clip, up to where its answer begins."""
        language = self.language_for(stated)
        return dict(self.processor.apply_transcription_request(samples, **({"language": language} if language else {})))

    def _code_of(self, label: str) -> str | None:
        """Return the processor's code for a language in any spelling, or None if the model does not know it."""
        if label and self._takes_language and label not in self._codes:
            self._codes[label] = None
            code = language_codes.code_of(label)
            for spelling in filter(None, ["fil" if code == "tl" else code, language_codes.wider_code_of(label), label]):
                with suppress(ValueError):
                    self.processor.apply_transcription_request(np.zeros(self.rate), language=spelling, tokenize=False)
                    self._codes[label] = spelling
                    break
        return self._codes.get(label)


class Qwen3Asr(SpeechLlm):
    """Qwen3-ASR. If the request names no language, its answer names one before the text."""

    model_types = ("qwen3_asr",)
    answer_without_language = "language None<asr_text>"
    decode_options: Mapping[str, Any] = {"return_format": "transcription_only"}

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        """Return the config. Raise a UserError for the first releases, which have the same model type."""
        if "thinker_config" in read_json(folder / CONFIG):
            raise UserError(
                f"{folder} is in the format of the package qwen-asr. Give the model in the format of transformers, "
                "such as Qwen/Qwen3-ASR-0.6B-hf."
            )
        return super().read_config(folder)
