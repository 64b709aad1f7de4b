"""Whisper's tokenizer, and the tokens before a transcript that name its language and its task."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import WhisperConfig, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ds_train.backends.huggingface import model_folder
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.backends.huggingface.whisper import files, generation
from ds_train.backends.huggingface.whisper.generation import Generation
from ds_train.backends.huggingface.whisper.packing import WindowFormat
from ds_train.backends.huggingface.whisper.recipes import FolderLanguage
from ds_train.config.recipe import Recipe
from ds_train.speech.corpus import languages
from ds_train.utils.errors import UserError, closest, one_line

ENGLISH = "<|en|>"

_NO_TIMESTAMPS = "<|notimestamps|>"
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_FRAMES_PER_POSITION = 2
_FROM_BASE_MODEL = "from the model that this one was tuned from"


class Prompts:
    """Turns a line's text and language into Whisper's training labels. The dataset and decoding share it."""

    def __init__(self, folder: Path, config: WhisperConfig, settings: TransformersSettings) -> None:
        """Load the folder's tokenizer and feature extractor, and check that they fit the model and the settings."""
        files.require_processor_files(folder)
        try:
            processor: Any = WhisperProcessor.from_pretrained(folder)
        except Exception as error:  # a damaged file can fail in any way
            raise UserError(f"cannot read Whisper's tokenizer and features from {folder}: {one_line(error)}") from error
        self.tokenizer = processor.tokenizer
        self.feature_extractor = processor.feature_extractor
        _require_fitting_features(folder, config, self.feature_extractor)
        vocabulary = self.tokenizer.get_vocab()
        _require_fitting_tokenizer(folder, config, vocabulary)

        self.generation = generation.read(folder, config, vocabulary)  # the folder's own decoding settings
        self.task = settings.task
        self.is_multilingual = bool(self.generation["is_multilingual"])
        self.language_ids: dict[str, int] = self.generation.get("lang_to_id", {})  # by tag
        self.max_labels = config.max_target_positions
        self.unknown_language_id = config.decoder_start_token_id  # a placeholder for the detected language
        self.start_id: int = config.decoder_start_token_id
        self.previous_text_id: int | None = self.generation.get("prev_sot_token_id")
        self.no_speech_id: int | None = vocabulary.get("<|nospeech|>", vocabulary.get("<|nocaptions|>"))
        self._end_id = config.eos_token_id
        no_timestamps_id = vocabulary[_NO_TIMESTAMPS]
        self.window_format = WindowFormat(
            rate=self.feature_extractor.sampling_rate,
            samples=self.feature_extractor.n_samples,
            max_labels=self.max_labels,
            end_id=self._end_id,
            no_timestamps_id=no_timestamps_id,
            has_timestamps=no_timestamps_id + 1 + config.max_source_positions < config.vocab_size,
        )
        # Tokens that were added to the tokenizer come after the timestamps, so transformers treats them as timestamps.
        self.added_ids = {
            number
            for token, number in vocabulary.items()
            if vocabulary[_NO_TIMESTAMPS] < number < config.vocab_size and not _TIMESTAMP.fullmatch(token)
        }

        self.language = None  # the tag of the recipe's `language`
        if settings.language and settings.language.lower() != "auto":
            self.language = self._require_known(settings.language)
        if self.task != "transcribe" and not self.is_multilingual:
            raise UserError(f"task={self.task} needs a multilingual model, and this one knows only English")

    def tag_of(self, labels: Iterable[str]) -> str | None:
        """Return the model's tag, such as `<|en|>`, for the first of these languages that it knows, or None.

        A language may be given in any spelling.
        """
        known = self.language_ids if self.is_multilingual else [ENGLISH]
        for label in labels:
            name = label.strip("<|> ").lower()
            # The wider code maps Cantonese to Chinese, for models before large-v3.
            for code in (TO_LANGUAGE_CODE.get(name, name), languages.code_of(label), languages.wider_code_of(label)):
                if f"<|{code}|>" in known:
                    return f"<|{code}|>"
        return None

    def language_in(self, settings: Generation) -> str | None:
        """Return the tag of the language that these decoding settings force, if any."""
        return self.tag_of([str(settings["language"])]) if "language" in settings else None

    def decoding_defaults(self, recipe: Recipe) -> Generation:
        """Return the folder's generation_config.json settings, with the default language and task filled in.

        Both come from `recipe` (see `read_model_folder`), or from the file if the recipe has neither. If a run set the
        file's language, that wins over a language read from the folder, but not over one that the user gave. Older runs
        kept the base model's file, so for them the recipe decides.
        """
        own = self.generation
        language, task = self.language, self.task
        if generation.CHANGES_KEY in own and isinstance(recipe.get("language"), FolderLanguage):
            language = self.language_in(own)
        elif not recipe.keys() & {"language", "task"}:  # not tuned here, so prompt it as `generate` would
            language, task = self.language_in(own), own.get("task", task)
        return generation.with_prompt(own, language, task)

    def labels(self, text: str, language: str | None) -> list[int]:
        """Return the token ids of the prompt, the text and the end token. The model adds the start token itself."""
        no_timestamps_id = self.generation["no_timestamps_token_id"]
        return [*self.language_and_task(language), no_timestamps_id, *self.text_ids(text), self._end_id]

    def language_and_task(self, language: str | None) -> list[int]:
        """Return the ids of the language and the task tokens. A model that knows only English has neither."""
        if not self.is_multilingual:
            return []
        language_id = self.language_ids[language] if language else self.unknown_language_id
        return [language_id, self.generation["task_to_id"][self.task]]

    def text_ids(self, text: str) -> list[int]:
        """Return a transcript's token ids. Whisper was trained with a space before every word, including the first."""
        return self.encode_plain(f" {text.strip()}") if text.strip() else []

    def encode_plain(self, text: str) -> list[int]:
        """Encode text with ordinary BPE pieces only.

        Special and added tokens are avoided, because decoding drops them.
        """
        backend = self.tokenizer.backend_tokenizer
        words = backend.pre_tokenizer.pre_tokenize_str(text)
        return [piece.id for word, _ in words for piece in backend.model.tokenize(word)]

    def _require_known(self, language: str) -> str:
        """Return the model's tag for a language, or raise a UserError if the model does not know it."""
        tag = self.tag_of([language])
        if tag:
            return tag
        advice = "Give the code or the name of the closest language that it knows, such as en or English."
        match = closest(language, TO_LANGUAGE_CODE)
        if not self.is_multilingual:
            advice = "It knows only English."
        elif match and self.tag_of([match]):
            advice = f"Did you mean {match}?"
        raise UserError(f"language={language} is not known to this model. {advice}")


def _require_fitting_features(folder: Path, config: WhisperConfig, extractor: Any) -> None:
    """Raise a UserError if the feature extractor's mel bins or window length do not match the model."""
    advice = f"Copy preprocessor_config.json or processor_config.json {_FROM_BASE_MODEL}, in place of this folder's."
    if extractor.feature_size != config.num_mel_bins:
        raise UserError(
            f"the model in {folder} takes {config.num_mel_bins} mel bins, but its feature extractor has "
            f"feature_size={extractor.feature_size}. {advice}"
        )
    frames = config.max_source_positions * _FRAMES_PER_POSITION
    if extractor.nb_max_frames != frames:
        raise UserError(
            f"the model in {folder} takes a window of {frames} frames, but its feature extractor makes "
            f"{extractor.nb_max_frames}, with chunk_length={extractor.chunk_length}. {advice}"
        )


def _require_fitting_tokenizer(folder: Path, config: WhisperConfig, vocabulary: dict[str, int]) -> None:
    """Raise a UserError if the tokenizer belongs to another Whisper model.

    English-only, multilingual and large-v3 models give their special tokens different ids.
    """
    actual = vocabulary.get(_NO_TIMESTAMPS)
    if actual is None or actual >= config.vocab_size:
        raise UserError(
            f"the tokenizer in {folder} is incomplete or of another model: it has no {_NO_TIMESTAMPS} among the "
            f"model's {config.vocab_size:,} tokens. Copy the tokenizer's files {_FROM_BASE_MODEL}."
        )
    expected = generation.stored_in(folder).get("no_timestamps_token_id", actual)
    if actual != expected:
        raise UserError(
            f"the tokenizer in {folder} and its {model_folder.GENERATION_CONFIG} are of different models: "
            f"{_NO_TIMESTAMPS} is token {actual} in one and {expected} in the other. Copy both {_FROM_BASE_MODEL}."
        )
