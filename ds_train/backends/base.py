"""What a back end, a library of models, must provide. The commands use nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.weights import Weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import Planner
from ds_train.engine.optimizers import Optimization
from ds_train.model.passes import Pass
from ds_train.resume.origins import Origins
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.decoding import Transcriber
from ds_train.speech.vocabulary import Vocabulary


class SpeechModel(ABC):
    """A model with its tokenizer and frontend, as a back end has built them from a recipe."""

    module: nn.Module  # its forward returns (loss, stats, weight)
    passes: Sequence[Pass] = ()  # what it needs in order to train rightly
    fast_passes: Sequence[Pass] = ()  # what `train_conf.fast` adds for its own kinds of layer

    @abstractmethod
    def vocabulary_fingerprint(self) -> str:
        """A hash of the token list. Resuming is refused if it has changed."""

    @abstractmethod
    def load_initial_weights(self, settings: Settings) -> Origins:
        """Returns where each tensor's values are from, also if building the model has loaded them."""

    @abstractmethod
    def freeze(self, settings: Settings) -> None:
        """Turn off `requires_grad` wherever the recipe asks."""

    @abstractmethod
    def open_dataset(self, path: Path, settings: Settings, *, training: bool) -> SpeechDataset:
        """`path` is one entry of the recipe's training or validation sets."""

    @abstractmethod
    def planner(self, settings: Settings) -> Planner:
        """What cuts the data into batches: `StockPlanner`, unless the user has a sampler of their own."""

    @abstractmethod
    def vocabularies(self) -> Sequence[Vocabulary]:
        """Its tokenizers. Start-up and `ds-train check` measure what each loses of the targets."""

    @abstractmethod
    def as_transcriber(self, device: torch.device, batch_size: int) -> Transcriber:
        """The transcriber takes the module for its own, so this model cannot also be trained."""

    @abstractmethod
    def assets(self, output_dir: Path) -> Assets:
        """For start-up: the files beside the weights that make the output folder load in the model's library."""


class Backend(ABC):
    """A library of models, such as FunASR."""

    @abstractmethod
    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Collective. Where `model` is a folder or a hub name, lay the recipe over that model's own."""

    @abstractmethod
    def read_model_folder(self, folder: Path) -> Recipe:
        """A recipe that builds the folder's model. Its `init_param` is the folder's weight file."""

    @abstractmethod
    def import_remote_code(self, recipe: Recipe) -> Path | None:
        """Import the user's own classes, and return their file. It is called only if the user trusts that code."""

    @abstractmethod
    def check_for_training(self, recipe: Recipe) -> None:
        """Refuse a kind of model that cannot train, and warn of doubtful files. The user's code is imported by now."""

    @abstractmethod
    def optimization(self, settings: Settings) -> Optimization:
        """The optimizer and the scheduler that the recipe names."""

    @abstractmethod
    def build_model(self, recipe: Recipe) -> SpeechModel:
        """On the host, with random weights that follow from the recipe's seed."""

    @abstractmethod
    def export_assets(self, output_dir: Path) -> Assets:
        """For `ds-train export`: the files beside the weights, from that run. They name nothing outside the export."""

    @abstractmethod
    def load_export(self, folder: Path) -> Weights:
        """The weights that the model has when its own library loads the folder, as a user would."""
