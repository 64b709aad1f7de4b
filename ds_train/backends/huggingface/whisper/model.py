"""A Whisper model with its tokenizer and features, built from a recipe."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from ds_train.backends.base import SpeechModel
from ds_train.backends.huggingface import recipes
from ds_train.backends.huggingface.model import TransformersModel, require_stock_sampler
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.backends.huggingface.whisper import files, generation, loss
from ds_train.backends.huggingface.whisper import recipes as whisper_recipes
from ds_train.backends.huggingface.whisper.dataset import DecodedDataset, WhisperDataset
from ds_train.backends.huggingface.whisper.generation import Generation, TrainingText, TrainingTokens
from ds_train.backends.huggingface.whisper.packed_dataset import PackedWhisperDataset
from ds_train.backends.huggingface.whisper.planning import PackingPlanner, WhisperPlanner
from ds_train.backends.huggingface.whisper.prompts import Prompts
from ds_train.backends.huggingface.whisper.transcriber import WhisperTranscriber
from ds_train.backends.huggingface.whisper.validation import WhisperDecoder
from ds_train.checkpoint.folder import RECIPE, Assets
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import Planner
from ds_train.resume.origins import Origins
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted

_LABELS_SHOWN = 5
_NO_UPPER_LIMITS = dict.fromkeys(("max_source_length", "max_target_length", "max_token_length"), math.inf)


class WhisperModel(TransformersModel):
    """A Whisper model, built from the folder that the recipe's `model_path` names."""

    auto_class = WhisperForConditionalGeneration
    pads_to_longest = False

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._prompts: Prompts = self.processor
        self._datasets: list[WhisperDataset] = []
        self._training_text = TrainingText(TrainingTokens(self._prompts.encode_plain))
        self._resumed_generation: Generation = {}
        self._decoding = self._prompts.decoding_defaults(recipe)
        self.passes = [loss.loss_pass(self._prompts, self._detects_languages)]

    @classmethod
    def read_config(cls, folder: Path) -> WhisperConfig:
        """Return the network's configuration from the folder's config.json."""
        return files.read_config(folder)

    def read_processor(self, config: Any) -> Prompts:
        """Return the tokenizer and the feature extractor, with the prompts of the run's language and task."""
        return Prompts(self.folder, config, self.settings)

    @classmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the defaults that are particular to Whisper."""
        return whisper_recipes.defaults(recipe, cls.read_config(Path(recipe["model_path"])).d_model)

    @classmethod
    def check_for_training(cls, recipe: Recipe) -> None:
        """Raise a UserError if the recipe has settings that do not suit Whisper."""
        whisper_recipes.check_for_training(recipe)

    def build_module(self, config: Any) -> Any:
        """Return the network for this configuration."""
        return WhisperForConditionalGeneration(config)

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume: the language, the task and those of LoRA."""
        settings = TransformersSettings.of(recipe)
        language = self._prompts.tag_of([settings.language] if settings.language else [])
        if not self._prompts.is_multilingual:
            language = None  # an English-only model's labels have no language token
        elif not (language or self._prompts.language):
            language = self._training_text.only_language
        labels = {"language": language and language.strip("<|>"), "task": settings.task}
        return super().run_defining_settings(recipe) | labels

    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Load the initial weights. A resumed run reads its stored decoding settings instead."""
        if resumes:
            with suppress(UserError):  # a damaged file is written again
                self._resumed_generation = generation.stored_in(settings.output_dir)
        return super().load_initial_weights(settings, resumes=resumes)

    def open_dataset(
        self, path: Path, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> WhisperDataset:
        """Open and return a training or validation set, and warn of lines with a missing or unknown language.

        A training set's tokens and languages are recorded. Start-up opens the training sets first, so if they have only
        one language, validation uses it as its default.
        """
        language = self._prompts.language
        if not training and self._prompts.is_multilingual:
            language = self._training_text.only_language or language
        training_text = self._training_text if training else None
        kind, conf = WhisperDataset, settings.dataset_conf
        if training and conf.pack:
            kind = PackedWhisperDataset
        elif not training and settings.train_conf.decodes:
            kind, conf = DecodedDataset, conf.model_copy(update=_NO_UPPER_LIMITS)
        dataset = kind(path, self._prompts, conf, language, training_text=training_text, rows=rows)
        _warn_of_unknown_languages(dataset, language)
        if dataset.lacks_language:
            log.warning(
                f"{dataset.name}: {dataset.lacks_language:,} utterances name no language, so the model guesses it for "
                "each. If you know it, say so, as with ++language=en."
            )
        self._datasets.append(dataset)
        return dataset

    def open_for_decoding(self, path: Path, settings: Settings) -> WhisperDataset:
        """Open a corpus that is only transcribed, and so may have audio and text of any length."""
        language = self._prompts.language_in(self._decoding) or self._prompts.language
        dataset = WhisperDataset(path, self._prompts, settings.dataset_conf, language, is_only_decoded=True)
        _warn_of_unknown_languages(dataset, language)
        return dataset

    def planner(self, settings: Settings) -> Planner:
        """Return the batch planner, with or without packing. Raise a UserError for a sampler that is not stock."""
        require_stock_sampler(settings)
        kind = PackingPlanner if settings.dataset_conf.pack else WhisperPlanner
        decoded_at_once = settings.train_conf.decode_batch_size if settings.train_conf.decodes else None
        return kind(
            settings.dataset_conf, settings.seed, self._prompts.feature_extractor.nb_max_frames, decoded_at_once
        )

    def decode_as(self, trained: SpeechModel) -> None:
        """Copy the decoding settings from `trained`, another `WhisperModel` whose training sets have been opened."""
        assert isinstance(trained, WhisperModel)
        self._decoding = trained.tuned_generation()

    def as_transcriber(self, device: torch.device, batch_size: int) -> WhisperTranscriber:
        """Wrap the model for decoding on this device, in batches of this size."""
        return WhisperTranscriber(self.module, self._prompts, self._decoding, device, batch_size)

    def as_decoder(self, device: torch.device, settings: Settings) -> WhisperDecoder:
        """Wrap the model for validation, which gets the loss and the transcripts from one pass of the encoder."""
        transcriber = self.as_transcriber(device, settings.train_conf.decode_batch_size)
        return WhisperDecoder(transcriber, settings.seed, settings.train_conf.decode_max_utterances)

    def assets(self, output_dir: Path) -> Assets:
        """Return the config, tokenizer and recipe files that go beside the weights in the output folder."""
        copied = files.files_beside_weights(self.folder, self.tuned_generation())
        return {**copied, RECIPE: recipes.as_yaml(self.recipe)}

    def tuned_generation(self) -> Generation:
        """Return the tuned model's decoding settings, derived from the training sets that have been opened."""
        prompts = self._prompts
        values = generation.for_tuned_model(
            prompts.generation, self.module.config, self._training_text, prompts.added_ids, self._resumed_generation
        )
        return generation.with_prompt(values, self._training_text.only_language, prompts.task)

    def _detects_languages(self) -> bool:
        """Return whether any open dataset has utterances whose language the model must detect."""
        return any(dataset.lacks_language for dataset in self._datasets)


def _warn_of_unknown_languages(dataset: WhisperDataset, language: str | None) -> None:
    """Warn that the default tag `language` stands in for the dataset's languages that the model does not know.

    Do nothing if there are no such languages, or if `language` is None.
    """
    unknown = dataset.unknown_labels()
    if not (unknown and language):
        return
    shown = ", ".join(repr(label[:40]) for label, _ in unknown.most_common(_LABELS_SHOWN))
    if len(unknown) > _LABELS_SHOWN:
        shown += ", ..."
    log.warning(
        f"{dataset.name}: language={language.strip('<|>')} stands in for {shown}, which the model does not know "
        f"({counted(unknown.total(), 'utterance')})"
    )
