"""Whisper's tokenizer, and the tokens before a transcript that name its language and its task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, WhisperConfig, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ds_train.backends.huggingface.model_folder import GENERATION_CONFIG
from ds_train.backends.huggingface.recipes import WhisperSettings
from ds_train.errors import UserError, closest, one_line
from ds_train.speech import languages
from ds_train.speech.clips import BadUtterance

_ENGLISH = "<|en|>"
_SIZE_OF_ENGLISH_VOCABULARY = 51864
_TASKS = ("transcribe", "translate")


class Prompts:
    """Turns a line's text and language into the labels that Whisper is taught. The dataset and decoding share it."""

    def __init__(self, folder: Path, config: WhisperConfig, settings: WhisperSettings) -> None:
        try:
            processor: Any = WhisperProcessor.from_pretrained(folder)
            self.tokenizer = processor.tokenizer
            self.feature_extractor = processor.feature_extractor
            self.generation_config = _generation_config(folder, config, self.tokenizer.get_vocab())
        except Exception as error:  # a file that is missing or damaged can fail in any way
            raise UserError(f"cannot read Whisper's tokenizer and features from {folder}: {one_line(error)}") from error
        self.task = settings.task
        self.is_multilingual = bool(self.generation_config.is_multilingual)
        self.language_ids: dict[str, int] = self.generation_config.lang_to_id  # by tag
        self.max_labels = config.max_target_positions
        self.unknown_language_id = config.decoder_start_token_id  # holds the place of the model's own guess
        self._end_id = config.eos_token_id

        self._usual_language = None if self.is_multilingual else _ENGLISH
        if settings.language and settings.language.lower() != "auto":
            self._usual_language = self._require_known(settings.language)
        if self.task != "transcribe" and not self.is_multilingual:
            raise UserError(f"task={self.task} needs a multilingual model, and this one knows only English")

    def language_of(self, fields: Mapping[str, str]) -> str | None:
        """Its tag. None where neither the line nor the recipe says."""
        stated = languages.stated_in(fields)
        if not stated:
            return self._usual_language
        tag = self._tag(stated)
        if tag is None:
            raise BadUtterance(f"the model does not know the language {stated[:40]!r}")
        return tag

    def for_generate(self, language: str | None) -> dict[str, str | None]:
        """The prompt, as options of transformers' `generate`."""
        if not self.is_multilingual:
            return {}
        return {"language": language, "task": self.task}

    def labels(self, text: str, language: str | None) -> list[int]:
        """Without the start token, which the model adds."""
        prompt = [self.generation_config.no_timestamps_token_id]
        if self.is_multilingual:
            language_id = self.language_ids[language] if language else self.unknown_language_id
            prompt = [language_id, self.generation_config.task_to_id[self.task], *prompt]
        return [*prompt, *self.encode(text), self._end_id]

    def encode(self, text: str) -> list[int]:
        """Whisper learnt each word with a space before it, the first too. What looks like a tag stays text."""
        if not text.strip():
            return []
        return self.tokenizer.encode(f" {text.strip()}", add_special_tokens=False, split_special_tokens=True)

    def _tag(self, language: str) -> str | None:
        code = TO_LANGUAGE_CODE.get(language.strip().lower()) or languages.code_of(language)
        if code == "yue" and "<|yue|>" not in self.language_ids:  # before large-v3, Cantonese counted as Chinese
            code = "zh"
        tag = f"<|{code}|>"
        known = self.language_ids if self.is_multilingual else [_ENGLISH]
        return tag if tag in known else None

    def _require_known(self, language: str) -> str:
        tag = self._tag(language)
        if tag:
            return tag
        advice = "Give a code such as en, or a name such as English."
        match = closest(language, TO_LANGUAGE_CODE)
        if not self.is_multilingual:
            advice = "It knows only English."
        elif match and self._tag(match):
            advice = f"Did you mean {match}?"
        raise UserError(f"language={language} is not one of this model's. {advice}")


def _generation_config(folder: Path, config: WhisperConfig, vocabulary: dict[str, int]) -> Any:
    """Models that early versions of transformers saved lack the ids of the prompt's tokens."""
    if (folder / GENERATION_CONFIG).is_file():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        generation = GenerationConfig.from_model_config(config)
    tags = [f"<|{code}|>" for code in sorted(set(TO_LANGUAGE_CODE.values()))]
    from_tokenizer = {
        "is_multilingual": _ENGLISH in vocabulary and config.vocab_size != _SIZE_OF_ENGLISH_VOCABULARY,
        "lang_to_id": {tag: vocabulary[tag] for tag in tags if tag in vocabulary},
        "task_to_id": {task: vocabulary[f"<|{task}|>"] for task in _TASKS if f"<|{task}|>" in vocabulary},
        "no_timestamps_token_id": vocabulary["<|notimestamps|>"],
        "max_length": config.max_target_positions,
    }
    for name, value in from_tokenizer.items():
        if getattr(generation, name, None) is None:
            setattr(generation, name, value)
    return generation
