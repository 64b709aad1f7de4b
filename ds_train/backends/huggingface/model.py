"""A Whisper model with its tokenizer and features, built from a recipe."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration
from transformers.initialization import no_init_weights

from ds_train.backends.base import SpeechModel
from ds_train.backends.huggingface import generation, loss, model_folder, recipes, weights
from ds_train.backends.huggingface.dataset import DecodedDataset, WhisperDataset
from ds_train.backends.huggingface.generation import Generation, TrainingText, TrainingTokens
from ds_train.backends.huggingface.packed_dataset import PackedWhisperDataset
from ds_train.backends.huggingface.planning import PackingPlanner, WhisperPlanner
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.backends.huggingface.recipes import WhisperSettings
from ds_train.backends.huggingface.transcriber import WhisperTranscriber
from ds_train.backends.huggingface.validation import WhisperDecoder
from ds_train.checkpoint.folder import RECIPE, Assets
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import STOCK_SAMPLERS, Planner
from ds_train.data.seeds import derive_seed, fingerprint_of, seed_host
from ds_train.engine.shards import with_frozen_weights
from ds_train.model.fast_layers import ONEDNN_LINEAR
from ds_train.model.meta_device import is_on_meta_device, load_weights_into
from ds_train.model.parameters import freeze
from ds_train.resume.origins import Origins
from ds_train.speech.checks.vocabulary import Vocabulary
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError, unknown_name_error
from ds_train.utils.log import log
from ds_train.utils.text import counted

_LABELS_SHOWN = 5
_NO_UPPER_LIMITS = dict.fromkeys(("max_source_length", "max_target_length", "max_token_length"), math.inf)


class WhisperModel(SpeechModel):
    """A Whisper model, built from the folder that the recipe's `model_path` names."""

    module: WhisperForConditionalGeneration
    pads_to_longest = False

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._folder = Path(recipe["model_path"])
        self._datasets: list[WhisperDataset] = []
        settings = WhisperSettings.of(recipe)
        config = model_folder.read_config(self._folder)
        self._prompts = Prompts(self._folder, config, settings)
        self._training_text = TrainingText(TrainingTokens(self._prompts.encode_plain))
        self._resumed_generation: Generation = {}
        self._decoding = self._prompts.decoding_defaults(recipe)

        with no_init_weights():  # every tensor will be loaded, and random initialization is slow
            self.module = WhisperForConditionalGeneration(config).float()
        self.module.tie_weights()
        if settings.lora:
            seed_host(derive_seed(settings.seed, "lora"))
            weights.add_lora(self.module, settings)

        self.passes = [loss.loss_pass(self._prompts, self._detects_languages)]
        self.fast_passes = [ONEDNN_LINEAR]
        self.library_weights = weights.as_library_weights(settings.lora)

    def vocabulary_fingerprint(self) -> str:
        """Return a hash of the tokenizer's tokens and their ids."""
        return fingerprint_of(ascii(sorted(self._prompts.tokenizer.get_vocab().items())))

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume: the language, the task and those of LoRA."""
        settings = WhisperSettings.of(recipe)
        language = self._prompts.tag_of([settings.language] if settings.language else [])
        if not self._prompts.is_multilingual:
            language = None  # an English-only model's labels have no language token
        elif not (language or self._prompts.language):
            language = self._training_text.only_language
        lora = settings.lora.model_dump() if settings.lora else {}
        labels = {"language": language and language.strip("<|>"), "task": settings.task}
        return labels | {f"lora_conf.{name}": value for name, value in lora.items()}

    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Load `init_param` or the pretrained weights, and return a record of where each tensor came from.

        A resumed run loads no weights here: it reads its stored decoding settings, and records the output folder as the
        source. A model on the meta device loads none either.
        """
        origins = Origins(starts_trained=True)
        source = settings.init_param or self._recipe["model"]
        if resumes:
            source = settings.output_dir
            with suppress(UserError):  # a damaged file is written again
                self._resumed_generation = generation.stored_in(settings.output_dir)
        elif not is_on_meta_device(self.module):
            # A model on the meta device gets its parameters from rank 0, and Whisper has no buffers.
            load_weights_into(self.module, self._initial_weights(settings))
        origins.note_loaded(self.module.state_dict(), str(source))
        return origins

    def freeze(self, settings: Settings) -> None:
        """Freeze the parameters that `freeze_param` names."""
        freeze(self.module, settings.freeze_param)

    def read_options(self, settings: Settings) -> ReadOptions:
        """Return the options with which Whisper's datasets read a corpus."""
        return ReadOptions.of(settings.dataset_conf, self._prompts.feature_extractor.sampling_rate)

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
        sampler = settings.dataset_conf.batch_sampler
        if sampler not in STOCK_SAMPLERS:
            raise unknown_name_error("dataset_conf.batch_sampler", sampler, STOCK_SAMPLERS)
        kind = PackingPlanner if settings.dataset_conf.pack else WhisperPlanner
        decoded_at_once = settings.train_conf.decode_batch_size if settings.train_conf.decodes else None
        return kind(
            settings.dataset_conf, settings.seed, self._prompts.feature_extractor.nb_max_frames, decoded_at_once
        )

    def vocabularies(self) -> list[Vocabulary]:
        """Return no tokenizers to check, because Whisper's byte-level tokenizer never loses text."""
        return []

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
        files = model_folder.files_beside_weights(self._folder, self.tuned_generation())
        return {**files, RECIPE: recipes.as_yaml(self._recipe)}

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

    def _initial_weights(self, settings: Settings) -> Weights:
        """Read `init_param` or the pretrained weights, and return them under this model's tensor names.

        LoRA tensors that the file lacks are left out, and so keep their initial values. Raise a UserError if the
        weights do not fit the model in any other way.
        """
        if settings.init_param:
            source = Path(settings.init_param).expanduser()
            saved = load_weights(source)
            saved = weights.with_output_layer(with_frozen_weights(source, saved) or saved)
        else:
            source = self._folder
            saved = weights.read_pretrained(source)

        unused = {weights.plain_name(name): tensor for name, tensor in saved.items()}
        found = {}
        for name, wanted in self.module.state_dict().items():
            tensor = unused.pop(weights.plain_name(name), None)
            if tensor is not None and tensor.shape == wanted.shape:
                found[name] = tensor
            elif tensor is not None or not weights.is_lora(name):
                raise UserError(f"{source} has no {name} of shape {tuple(wanted.shape)}, so it does not fit this model")
        if any(map(weights.is_lora, unused)):
            raise UserError(f"{source} has LoRA tensors that this model lacks. Give its folder as `model` instead.")
        return found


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
