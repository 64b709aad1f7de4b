"""What a back end, a library of models, must provide. The commands use nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.weights import LibraryWeights, Weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import Planner
from ds_train.engine.optim.optimizers import Optimization
from ds_train.engine.shards import read_whole_weights
from ds_train.model.passes import Pass
from ds_train.resume.origins import Origins
from ds_train.speech.checks.vocabulary import Vocabulary
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.decoding import Transcriber

NEEDS_NO_NEW_TOKENS = (
    "this model needs no dataset_conf.new_tokens: its tokenizer is byte-level, and spells any word. "
    "Remove the setting, and train on speech that has the words."
)


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `ds-train export` that say what to write."""

    kind: str | None = None  # the `--format`; None for the library's own
    merge_lora: bool = False
    trusts_code: bool = False  # whether the run's `remote_code` may be imported


@dataclass(frozen=True)
class Exported:
    """What a back end has to say of an export."""

    how_to_load: str  # lines of Python, to be run in the export's folder
    checks: Sequence[str]  # each completes "checked that ..."


class SpeechModel(ABC):
    """A model with its tokenizer and frontend, as a back end has built them from a recipe."""

    module: nn.Module  # under `passes`, its forward returns (loss, stats, weight)
    passes: Sequence[Pass] = ()  # what it needs in order to train rightly
    fast_passes: Sequence[Pass] = ()  # what `train_conf.fast` adds for its own kinds of layer
    pads_to_longest: bool = True  # of a batch's clips, and not to a fixed window
    library_weights: LibraryWeights | None = None  # where its library cannot read model.pt

    @abstractmethod
    def vocabulary_fingerprint(self) -> str:
        """A hash of the token list. Resuming is refused if it has changed."""

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return, by dotted name, a recipe's values that decide labels and features, in one spelling each.

        A resumed run must have the same. For most models `language` only steers decoding, and so counts as unset.
        """
        return {"language": None, "task": None}

    @abstractmethod
    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Returns where each tensor's values are from, also if building the model has loaded them.

        A run that `resumes` gets all its weights from the checkpoint later.
        """

    @abstractmethod
    def freeze(self, settings: Settings) -> None:
        """Turn off `requires_grad` wherever the recipe asks."""

    @abstractmethod
    def open_dataset(self, path: Path, settings: Settings, *, training: bool) -> SpeechDataset:
        """`path` is one entry of the recipe's training or validation sets."""

    def open_for_decoding(self, path: Path, settings: Settings) -> SpeechDataset:
        """For `ds-train evaluate`, which computes no loss."""
        return self.open_dataset(path, settings, training=False)

    @abstractmethod
    def planner(self, settings: Settings) -> Planner:
        """What cuts the data into batches: `StockPlanner`, unless the user has a sampler of their own."""

    @abstractmethod
    def vocabularies(self) -> Sequence[Vocabulary]:
        """Its tokenizers. Start-up and `ds-train check` measure what each loses of the targets."""

    def decode_as(self, trained: "SpeechModel") -> None:  # noqa: B027
        """Take over the decoding settings that `trained`, a model of the same recipe, chose from its training data."""

    @abstractmethod
    def as_transcriber(self, device: torch.device, batch_size: int) -> Transcriber:
        """The transcriber takes the module for its own, so this model cannot also be trained."""

    @abstractmethod
    def assets(self, output_dir: Path) -> Assets:
        """For start-up: the files beside the weights that make the output folder load in the model's library."""


class Backend(ABC):
    """A library of models, such as FunASR."""

    primary_metric = "cer"  # the error rate that its models are usually judged by
    own_keys: Sequence[str] = ()  # at the top of a recipe, beside `Settings` and FunASR's

    def normalize_recipe(self, recipe: Recipe) -> Recipe:
        """Where the library's own scripts put a setting elsewhere than `Settings` does."""
        return recipe

    def read_weights(self, folder: Path, name: str) -> Weights:
        """A model folder's weight file, with all the model's tensors."""
        return read_whole_weights(folder, name)

    def library_weights(self, output_dir: Path) -> LibraryWeights | None:
        """Return `SpeechModel.library_weights` for a run's model, without building it."""
        return None

    @abstractmethod
    def find_model(self, name: str, hub: str | None = None) -> Path:
        """Collective. The folder of a model that a command names, downloaded if need be."""

    @abstractmethod
    def window_seconds(self, folder: Path) -> float:
        """The longest piece of a recording that the folder's model should be given at once."""

    @abstractmethod
    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Collective. Where `model` is a folder or a hub name, lay the recipe over that model's own."""

    @abstractmethod
    def read_model_folder(self, folder: Path) -> Recipe:
        """A recipe that builds the folder's model. Its `init_param` is the folder's weight file."""

    @abstractmethod
    def import_remote_code(self, recipe: Recipe) -> Path | None:
        """Import the user's own classes, and return their file. It is called only if the user trusts that code."""

    def refuse_untrusted_code(self, recipe: Recipe) -> None:  # noqa: B027
        """Raise `UserError` if a model folder's recipe needs or would run code of its own. Call it without trust."""

    @abstractmethod
    def check_for_training(self, recipe: Recipe) -> None:
        """Refuse a kind of model that cannot train, and warn of doubtful files. The user's code is imported by now."""

    @abstractmethod
    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        """A recipe whose tokenizer has these words, and whose model grows its initial weights to fit."""

    @abstractmethod
    def optimization(self, settings: Settings) -> Optimization:
        """The optimizer and the scheduler that the recipe names."""

    @abstractmethod
    def build_model(self, recipe: Recipe) -> SpeechModel:
        """On the host. Any weights that `load_initial_weights` will not give it follow from the recipe's seed."""

    @abstractmethod
    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write that run's model with these weights into an empty folder, which names nothing outside itself."""
