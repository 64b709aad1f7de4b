"""The base class of a kind of model, which trains on single utterances of any length. Whisper does not use it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from ds_train import distributed
from ds_train.backends.huggingface import batches, kind_files, recipes
from ds_train.backends.huggingface.batches import PADDING_LABEL, Inputs
from ds_train.backends.huggingface.dataset import ClipDataset
from ds_train.backends.huggingface.model import TransformersModel, require_stock_sampler
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.backends.huggingface.transcriber import ClipTranscriber
from ds_train.checkpoint.folder import RECIPE, Assets
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.dataset import evenly_spaced
from ds_train.data.plan import ESPNET_SAMPLER, Planner, StockPlanner
from ds_train.model.parameters import freeze
from ds_train.model.passes import Pass
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from ds_train.utils.patching import Patches

Loss = tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor | int]  # the loss, stats, and what it is a mean over

_LINES_SAMPLED = 5000


class Kind(TransformersModel):
    """A kind of model. A subclass in kinds/ sets the class's attributes, and writes `example`, `loss` and `decode`."""

    model_types: ClassVar[tuple[str, ...]] = ()  # as in config.json
    learning_rate: ClassVar[float]
    encoder_name = "encoder"  # the module that `freeze_param=encoder` means
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")
    switches: ClassVar[tuple[str, ...]] = ()  # its own keys of `model_conf`, which `is_on` reads
    decodes_batches = False  # True only if padding changes no hypothesis

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.module.config.architectures = [type(self.module).__name__]
        self.passes = [Pass("the loss", self._return_loss)]

    @abstractmethod
    def example(self, samples: np.ndarray, text: str, language: str) -> Inputs:
        """Return one utterance's inputs and `labels`, as a batch of one. Raise BadUtterance if it cannot be learnt.

        `language` is what the corpus states for the utterance, in any spelling, or an empty string.
        """

    @abstractmethod
    def loss(self, forward: Callable[..., Any], /, **batch: Any) -> Loss:
        """Call the network's own `forward` on a batch, and return the mean loss, stats, and what it is a mean over."""

    @abstractmethod
    def decode(self, clips: Sequence[np.ndarray], languages: Sequence[str]) -> list[str]:
        """Return the text that stock transformers gives for each clip. There is one, unless `decodes_batches`."""

    def batch(self, examples: list[Inputs]) -> Mapping[str, Any]:
        """Return the examples as one batch, padded on the right."""
        return batches.joined(examples)

    def read_processor(self, config: Any) -> Any:
        """Return the folder's processor, which holds the tokenizer and the feature extractor."""
        return kind_files.read_processor(self.folder)

    def build_module(self, config: Any) -> Any:
        """Return the network, with the rates of dropout and masking that `model_conf` sets."""
        options = without_keys(self.recipe.get("model_conf") or {}, ["hub", *self.switches])
        kind_files.set_regularization(config, options)
        return super().build_module(config)

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        """Return the network's configuration from the folder's config.json."""
        return kind_files.read_config(folder)

    @classmethod
    def language_of_lines(cls, recipe: Recipe) -> str | None:
        """Return the language of most training lines, if no line states another. All ranks must call it.

        A resumed run keeps the language that it began with.
        """
        with distributed.together():
            language = _language_of_run(recipes.parsed_quietly(recipe)) if distributed.is_master() else None
        return distributed.from_master(language)

    @classmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the defaults: batches of utterances of like length, and no layers dropped at random."""
        defaults: Recipe = {
            "optim_conf": {"lr": cls.learning_rate},
            "dataset_conf": {"batch_size": 8, "batch_sampler": ESPNET_SAMPLER},
        }
        if "layerdrop" in kind_files.regularization_of(cls.read_config(Path(recipe["model_path"]))):
            defaults["model_conf"] = {"layerdrop": 0.0}  # ZeRO stage 3 needs every rank to run the same layers
        if TransformersSettings.of(recipe).lora:
            defaults["lora_conf"] = {"target_modules": list(cls.lora_targets)}
        return defaults

    @classmethod
    def check_for_training(cls, recipe: Recipe) -> None:
        """Raise a UserError if the recipe has a setting that is only for Whisper."""
        if recipes.parsed_quietly(recipe).dataset_conf.pack:
            raise UserError("dataset_conf.pack is for Whisper. This model takes batches of any length. Remove it.")
        if TransformersSettings.of(recipe).task != "transcribe":
            raise UserError("task=translate is for Whisper. This model learns whatever its targets say. Remove it.")

    @staticmethod
    def is_on(recipe: Recipe, switch: str, default: bool = False) -> bool:
        """Return the value of one of the `switches`. Raise a UserError unless it is true or false."""
        value = (recipe.get("model_conf") or {}).get(switch, default)
        if not isinstance(value, bool):
            raise UserError(f"model_conf.{switch}={value!r}: give true or false")
        return value

    def freeze(self, settings: Settings) -> None:
        """Freeze the parameters that `freeze_param` names. `encoder` is the audio encoder, whatever its own name."""
        freeze(self.module, [self.encoder_name if name == "encoder" else name for name in settings.freeze_param])

    def open_dataset(
        self, path: Path, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> ClipDataset:
        """Open and return a training or validation set."""
        index = ManifestIndex(path, self.read_options(settings), rows)
        return ClipDataset(index, settings.dataset_conf, self.rate, self.example, self.batch)

    def planner(self, settings: Settings) -> Planner:
        """Return the batch planner. Raise a UserError for a sampler that is not stock."""
        require_stock_sampler(settings)
        return StockPlanner(settings.dataset_conf, settings.seed)

    def as_transcriber(self, device: torch.device, batch_size: int) -> ClipTranscriber:
        """Wrap the model for decoding on this device."""
        return ClipTranscriber(self.module, self.decode, self.rate, device, batch_size if self.decodes_batches else 1)

    def assets(self, output_dir: Path) -> Assets:
        """Return the config, processor and recipe files that go beside the weights in the output folder."""
        generation = [self.module.generation_config] if self.module.can_generate() else []
        files = kind_files.saved_files(
            self.module.config, self.processor, self.processor.feature_extractor, *generation
        )
        return {**files, RECIPE: recipes.as_yaml(self.recipe)}

    def features(self, samples: np.ndarray) -> Inputs:
        """Return the feature extractor's output for one clip, with its mask, as a batch of one."""
        options = {"sampling_rate": self.rate, "return_attention_mask": True, "return_tensors": "pt"}
        return dict(self.processor.feature_extractor(samples, **options))

    def on_device(self, inputs: Inputs) -> Inputs:
        """Return the inputs on the network's device."""
        return {name: tensor.to(self.module.device) for name, tensor in inputs.items()}

    def _return_loss(self, model: nn.Module, patches: Patches) -> None:
        """Patch the network's forward to return `(loss, stats, weight)`."""
        patches.wrap(model, "forward", self.loss)


def _language_of_run(settings: Settings) -> str | None:
    """Return the stored language of a run that is resumed, or the one that a sample of its training lines states."""
    if stored := recipes.of_resumed_run(settings):
        return stored.get("language")
    stated = []
    for path in settings.train_data_set_list:
        index = ManifestIndex(path, ReadOptions.of(settings.dataset_conf), reports=False)
        stated += [languages.stated_in(index.fields(row)) for row in evenly_spaced(len(index), _LINES_SAMPLED)]
    labels = list(filter(None, stated))
    is_one_language = len(set(map(languages.code_of, labels))) == 1
    return labels[0] if is_one_language and 2 * len(labels) > len(stated) else None


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> Loss:
    """Return the mean cross-entropy of each position's logits with its label, the accuracy, and the label count."""
    count = (labels != PADDING_LABEL).sum()
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=PADDING_LABEL)
    return loss, {"acc": (logits.argmax(-1) == labels).sum() / count}, count
