"""The interface that a back end (a library of models) implements. The commands use back ends only through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ds_train.backends.runtimes.base import FULL_PRECISION
from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.weights import LibraryWeights, Weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import Planner
from ds_train.engine.optim.optimizers import Optimization
from ds_train.engine.shards import read_whole_weights
from ds_train.model.graphs.stacks import FindStacks
from ds_train.model.passes import Pass
from ds_train.resume.origins import Origins
from ds_train.speech.checks.vocabulary import Vocabulary
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.decoding import SpeechDecoder, TorchTranscriber


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `ds-train export` that choose what is written."""

    kind: str | None = None  # the `--format`; None for the library's own
    precision: str = FULL_PRECISION  # or that of `--quantize`
    merge_lora: bool = False
    trusts_code: bool = False  # whether the run's `remote_code` may be imported


@dataclass(frozen=True)
class Exported:
    """The result of an export: how to load the exported model, and which checks it passed."""

    how_to_load: str  # lines of Python, to be run in the export's folder
    checks: Sequence[str]  # each completes "checked that ..."
    library: str | None = None  # the `library_name` of its model card
    why_not_run: str = ""  # if the export cannot transcribe on this machine, as for want of a package


class SpeechModel(ABC):
    """A model with its tokenizer and frontend, as a back end has built them from a recipe."""

    module: nn.Module  # with `passes` applied, its forward returns (loss, stats, weight)
    passes: Sequence[Pass] = ()  # patches that the model needs to train correctly
    fast_passes: Sequence[Pass] = ()  # patches for speed that change only rounding
    find_stacks: FindStacks | None = None  # for `train_conf.cuda_graphs`
    pads_to_longest: bool = True  # False if clips are padded to a fixed window, as Whisper's are
    library_weights: LibraryWeights | None = None  # an extra weight file, if the library cannot read model.pt

    @abstractmethod
    def vocabulary_fingerprint(self) -> str:
        """Return a hash of the token list. A run is not resumed if the hash has changed."""

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that decide labels and features, which must not change when a run is resumed.

        By default `language` and `task` are always returned as None, because for most models they affect only decoding.

        Args:
            recipe: The recipe to read the values from. It may be the stored recipe of an earlier start.

        Returns:
            The values by dotted name. They are normalized, so that two spellings of one value compare equal.
        """
        return {"language": None, "task": None}

    @abstractmethod
    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Load the pretrained weights, or `init_param`, into `module`.

        Args:
            settings: The run's settings.
            resumes: Whether the run is resumed. It then gets all its weights from the checkpoint later.

        Returns:
            Where each tensor's values came from, including tensors that were loaded when the model was built.

        Raises:
            UserError: The weights are missing or do not fit the model.
        """

    def completed(self, weights: Weights) -> Weights:
        """Return a model folder's weights with what this model needs besides, such as the adapter of its language."""
        return weights

    @abstractmethod
    def freeze(self, settings: Settings) -> None:
        """Turn off `requires_grad` for the parameters that the settings freeze."""

    @abstractmethod
    def read_options(self, settings: Settings) -> ReadOptions:
        """Return the options with which this model's datasets read a corpus."""

    @abstractmethod
    def open_dataset(
        self, path: Path, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> SpeechDataset:
        """Open one training or validation set.

        Args:
            path: One entry of the recipe's training or validation sets.
            settings: The run's settings.
            training: True for a training set, False for a validation set.
            rows: The sorted rows of the corpus to use, or None for all.

        Returns:
            A dataset that loads and batches utterances for this model.

        Raises:
            UserError: The corpus cannot be read, or too much of it is unusable.
        """

    def open_for_decoding(self, path: Path, settings: Settings) -> SpeechDataset:
        """Open a dataset that is only transcribed, as by `ds-train evaluate`, which computes no loss."""
        return self.open_dataset(path, settings, training=False)

    @abstractmethod
    def planner(self, settings: Settings) -> Planner:
        """Return the planner that groups utterances into batches.

        This is `StockPlanner`, unless the recipe names a user's own sampler.
        """

    @abstractmethod
    def vocabularies(self) -> Sequence[Vocabulary]:
        """Return the model's tokenizers, so that start-up and `ds-train check` can measure how much text they lose."""

    def decode_as(self, trained: "SpeechModel") -> None:  # noqa: B027
        """Copy the decoding settings that another model derived from its training data.

        Args:
            trained: A model of the same recipe whose training sets have been opened.
        """

    @abstractmethod
    def as_transcriber(self, device: torch.device, batch_size: int) -> TorchTranscriber:
        """Return a transcriber that decodes with this model.

        The transcriber takes over `module`, so this model cannot also be trained.

        Args:
            device: Where to decode.
            batch_size: Utterances to decode at once, if the model can decode batches.

        Raises:
            UserError: This kind of model cannot transcribe.
        """

    def as_decoder(self, device: torch.device, settings: Settings) -> SpeechDecoder:
        """Return the decoder with which validation scores a run. Like `as_transcriber`, it takes over `module`."""
        transcriber = self.as_transcriber(device, settings.train_conf.decode_batch_size)
        return SpeechDecoder(transcriber, settings.seed, settings.train_conf.decode_max_utterances)

    @abstractmethod
    def assets(self, output_dir: Path) -> Assets:
        """Return the files, other than weights, that the model's library needs to load the output folder.

        Args:
            output_dir: The run's output folder. Start-up writes the files there.

        Returns:
            For each file name, the text to write or the path to copy.
        """


class Backend(ABC):
    """A library of models, such as FunASR."""

    primary_metric = "cer"  # the error rate that is usually reported for this library's models
    own_keys: Sequence[str] = ()  # top-level recipe keys that it reads, besides those of `Settings` and of FunASR

    def normalize_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with each setting moved to where `Settings` expects it. By default, nothing is moved."""
        return recipe

    def read_weights(self, folder: Path, name: str) -> Weights:
        """Read all the model's tensors, frozen ones included, from the weight file `name` of a model folder."""
        return read_whole_weights(folder, name)

    def library_weights(self, output_dir: Path) -> LibraryWeights | None:
        """Return the `LibraryWeights` of an output folder, or None if the library needs no weight file but model.pt."""
        return None

    @abstractmethod
    def find_model(self, name: str, hub: str | None = None) -> Path:
        """Return the folder of a model, and download the model first if needed.

        All ranks must call it.

        Args:
            name: A folder, or a model's name on a hub.
            hub: The hub to download from, or None for the library's default.

        Raises:
            UserError: The model is not found and cannot be downloaded.
        """

    @abstractmethod
    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of a recording, in seconds, that the folder's model should decode at once."""

    @abstractmethod
    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe, completed from the pretrained model that its `model` names.

        The user's settings override the model's own. A model on a hub is downloaded. All ranks must call it.

        Raises:
            UserError: The model is not found, or has code that the user has not trusted.
        """

    @abstractmethod
    def read_model_folder(self, folder: Path) -> Recipe:
        """Return a recipe that builds the folder's model, with the folder's weight file as `init_param`.

        Raises:
            UserError: The folder is not a model folder, or is damaged.
        """

    @abstractmethod
    def import_remote_code(self, recipe: Recipe) -> Path | None:
        """Import the recipe's `remote_code`, which registers a user's own classes.

        Call it only if the user trusts that code.

        Returns:
            The file that was imported, or None if no such code is used.

        Raises:
            UserError: The file is missing or fails to import.
        """

    def refuse_untrusted_code(self, recipe: Recipe) -> None:  # noqa: B027
        """Raise a UserError if a model folder's recipe needs or would run its own code.

        Call it when the user has not said that they trust the model.
        """

    @abstractmethod
    def check_for_training(self, recipe: Recipe) -> None:
        """Check that the recipe's model can be trained, and warn about files that look wrong.

        Call it after `import_remote_code`.

        Raises:
            UserError: This kind of model cannot be trained, or a setting does not apply to it.
        """

    @abstractmethod
    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        """Return a copy of the recipe whose tokenizer has a token for each of the words.

        The model's initial weights are extended to the larger vocabulary when they are loaded.

        Raises:
            UserError: Words cannot be added to this tokenizer.
        """

    @abstractmethod
    def optimization(self, settings: Settings) -> Optimization:
        """Return the optimizer and the scheduler that the settings name."""

    @abstractmethod
    def build_model(self, recipe: Recipe) -> SpeechModel:
        """Build the recipe's model on the CPU, with its tokenizer and frontend.

        Weights that `load_initial_weights` will not load are initialized from the recipe's seed.

        Raises:
            UserError: The model cannot be built from this recipe.
        """

    @abstractmethod
    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write a run's model into a self-contained folder, which refers to no file outside itself.

        Args:
            output_dir: The run's output folder.
            tensors: The weights to export.
            folder: An empty folder to write into.
            options: The format, and the other flags of `ds-train export`.

        Returns:
            How to load the export, and which checks it passed.

        Raises:
            UserError: This model cannot be exported in that format.
        """
