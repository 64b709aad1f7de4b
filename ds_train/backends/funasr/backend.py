"""The `Backend` for FunASR. It delegates to the other modules of this package."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ds_train.backends.base import Backend, Exported, ExportOptions, SpeechModel
from ds_train.backends.funasr import decoding_options, fit, passes, registry
from ds_train.backends.funasr.data import frontend
from ds_train.backends.funasr.data.datasets import FunasrDataset, read_options_of
from ds_train.backends.funasr.data.own_sampler import UserSamplerPlanner
from ds_train.backends.funasr.export import assets, funasr_folder, lora, onnx_folder, onnx_model, sherpa_folder
from ds_train.backends.funasr.loading import model_folder, trust
from ds_train.backends.funasr.loading.initial_weights import load_initial_weights
from ds_train.backends.funasr.model import build_parts, train_only_lora
from ds_train.backends.funasr.stacks import find_stacks
from ds_train.backends.funasr.tokenizer.files import TokenizerFiles
from ds_train.backends.funasr.tokenizer.new_words import with_new_words
from ds_train.backends.funasr.tokenizer.vocabularies import FunasrVocabulary, vocabularies_of
from ds_train.backends.funasr.transcriber import FunasrTranscriber
from ds_train.backends.runtimes.base import FUNASR_ONNX, ONNX, SHERPA, Description
from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.weights import Weights, has_lora
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import STOCK_SAMPLERS, Planner, StockPlanner
from ds_train.engine.optim.optimizers import Optimization
from ds_train.model.parameters import freeze
from ds_train.resume.origins import Origins
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError

_GRAPH_FORMATS = {"onnx": (FUNASR_ONNX, onnx_folder.write), "sherpa": (SHERPA, sherpa_folder.write)}


class FunasrModel(SpeechModel):
    """Any model in FunASR's registry, including one that a user's code has registered."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._parts = build_parts(recipe)
        self.module = self._parts.model
        self.passes = (*passes.PASSES, fit.batch_mismatch_pass(recipe))
        self.fast_passes = passes.FAST_PASSES
        self.find_stacks = find_stacks
        self.training_sets: dict[FunasrDataset, float] = {}  # with their repeat factors

    def vocabulary_fingerprint(self) -> str:
        """Return a hash of the token list and the vocabulary size."""
        options = self._parts.options
        tokens = options.get("token_list") or self._parts.tokens or None
        if isinstance(tokens, dict):
            tokens = sorted(tokens.items())
        description = ascii((tokens, options["vocab_size"]))
        return hashlib.sha256(description.encode()).hexdigest()[:16]

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume: the frontend's options, by dotted name.

        `language` and `task` are included too, always as None, so that changing them does not prevent a resume.
        """
        return super().run_defining_settings(recipe) | frontend.frontend_options(self._parts.frontend, recipe)

    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Load `init_param` into the model, and return where each tensor's values came from."""
        return load_initial_weights(self._parts, settings, resumes=resumes)

    def freeze(self, settings: Settings) -> None:
        """Freeze the parameters that `freeze_param` names.

        With `lora_only`, also freeze all but LoRA's and the biases that `lora_bias` selects.
        """
        freeze(self.module, settings.freeze_param)
        if settings.lora_only:
            train_only_lora(self.module, settings.lora_bias)

    def read_options(self, settings: Settings) -> ReadOptions:
        """Return the options with which FunASR's datasets read a corpus."""
        return read_options_of(self._parts, settings)

    def open_dataset(
        self, path: Path, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> FunasrDataset:
        """Open a corpus with the recipe's dataset class, and remember it if it is a training set."""
        loader = self._parts.dataset_conf.get("dataloader", "DataloaderMapStyle")
        if training and loader != "DataloaderMapStyle":
            raise UserError(f"dataset_conf.dataloader={loader} is not supported: batches are planned from a manifest")
        dataset = FunasrDataset(path, self._parts, settings, training=training, rows=rows)
        if training:
            self.training_sets[dataset] = settings.train_data_set_list.get(path, 1.0)
        return dataset

    def planner(self, settings: Settings) -> Planner:
        """Return the batch planner: ours for FunASR's stock samplers, or a wrapper around a user's own sampler."""
        name = settings.dataset_conf.batch_sampler
        sampler = registry.look_up("dataset_conf.batch_sampler", name)
        if name in STOCK_SAMPLERS and registry.is_stock(sampler):  # a user may have registered over a stock name
            return StockPlanner(settings.dataset_conf, settings.seed)
        if settings.dataset_conf.batch_size == "auto":
            raise UserError(f"dataset_conf.batch_size=auto needs a stock batch_sampler, and {name} is your own")
        return UserSamplerPlanner(name, self._parts.dataset_conf, settings.seed)

    def vocabularies(self) -> list[FunasrVocabulary]:
        """Return the model's tokenizers, wrapped so that their loss of text can be measured."""
        return vocabularies_of(self._parts)

    def decode_as(self, trained: SpeechModel) -> None:
        """Take the training sets of `trained`, so that this model decodes with their tags and prompt."""
        assert isinstance(trained, FunasrModel)
        self.training_sets = trained.training_sets

    def as_transcriber(self, device: torch.device, batch_size: int) -> FunasrTranscriber:
        """Wrap the model for decoding, with the tags or the prompt that it was trained on."""
        return FunasrTranscriber(self._parts, device, batch_size, self._decoding_from_training())

    def assets(self, output_dir: Path) -> Assets:
        """Return the files, other than weights, to write into the output folder: configs, tokenizer, CMVN and code.

        Raise a UserError if the run would resume with other CMVN values.
        """
        frontend.require_the_same_cmvn(self._recipe, output_dir)
        files = assets.for_output_folder(
            self._recipe, self._parts.family, output_dir.resolve(), self._decoding_from_training()
        )
        return self._parts.tokenizer_files.repair_assets(files)

    def _decoding_from_training(self) -> decoding_options.Options:
        """Return the decoding settings that follow from the training sets opened so far."""
        return decoding_options.from_training_data(self._parts, self.training_sets)


class FunasrBackend(Backend):
    """Recipes and model folders in FunASR's format."""

    own_keys = ("use_itn",)

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe merged over its pretrained model's, if it names one.

        Download that model if needed, and raise a UserError if it cannot be trained. All ranks must call it.
        """
        recipe = model_folder.resolve_recipe(recipe)
        if not recipe.get("trust_remote_code"):  # a user's code may register another class under the same name
            fit.require_trainable(recipe)  # first, so that errors about its other settings do not hide this one
        return recipe

    def find_recipes_model(self, recipe: Recipe) -> Path:
        """Return the folder of the recipe's `model`, downloading it if needed. All ranks must call it."""
        return model_folder.find(recipe)

    def find_model(self, name: str, hub: str | None = None) -> Path:
        """Return the local folder of a model's path or hub name, downloading it if needed."""
        return model_folder.find({"model": name, "hub": hub} if hub else {"model": name})

    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of audio, in seconds, that the folder's model should decode at once."""
        return model_folder.window_seconds(folder)

    def read_model_folder(self, folder: Path) -> Recipe:
        """Return the recipe that builds the model in this folder."""
        return model_folder.read_folder(folder)

    def import_remote_code(self, recipe: Recipe) -> Path | None:
        """Trust remote code from now on, import the recipe's file, and return its path if there is one."""
        trust.grant()
        return registry.import_remote_code(recipe)

    def refuse_untrusted_code(self, recipe: Recipe) -> None:
        """Raise a UserError if the recipe needs or would run the model folder's code.

        Call it only when the user has not trusted the model: it does not check that itself.
        """
        trust.refuse_own_code(recipe, trust.FLAG)
        trust.refuse_hidden_code(recipe, trust.FLAG)

    def check_for_training(self, recipe: Recipe) -> None:
        """Raise a UserError if the model class cannot be trained, and warn of blank lines in its token lists."""
        fit.require_trainable(recipe)
        if (recipe.get("dataset_conf") or {}).get("pack"):
            raise UserError("dataset_conf.pack is for Whisper. FunASR's models take batches of any length. Remove it.")
        for token_list in TokenizerFiles(recipe).token_lists.values():
            token_list.warn_of_blank_line()

    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        """Write tokenizer files that have these words, and return a recipe that uses them."""
        return with_new_words(recipe, words)

    def optimization(self, settings: Settings) -> Optimization:
        """Return the optimizer and the scheduler that the settings name."""
        return registry.optimization(settings)

    def build_model(self, recipe: Recipe) -> FunasrModel:
        """Build the recipe's model, tokenizer and frontend, without loading `init_param`."""
        return FunasrModel(recipe)

    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write the model as a FunASR folder or as ONNX. LoRA is merged on request, and always for ONNX."""
        recipe = model_folder.read_folder(output_dir)
        if options.trusts_code:
            trust.grant()
        else:
            self.refuse_untrusted_code(recipe)
        if "remote_code" in recipe:
            if not options.trusts_code:
                raise UserError(f"{output_dir} names remote_code, which export imports only with {trust.FLAG}")
            registry.import_remote_code(recipe)
            build_parts(recipe)  # to record which files the user's code opens
        if options.kind == "ct2":
            raise UserError(f"--format ct2 is for Whisper, and this model is {recipe['model']}")
        is_graph = options.kind in _GRAPH_FORMATS
        if is_graph:
            onnx_model.require_exportable(recipe, str(options.kind))

        merges = has_lora(tensors) and (options.merge_lora or is_graph)
        if merges:
            tensors = lora.merged(build_parts(recipe).model, tensors)
            recipe = lora.plain_recipe(recipe)

        window = self.window_seconds(output_dir)
        if is_graph:
            exported = _export_graph(recipe, tensors, folder, options, window)
        else:
            exported = funasr_folder.write(recipe, tensors, folder, window)
        if merges:
            return replace(exported, checks=[*exported.checks, "merging LoRA changed no layer's outputs"])
        return exported


def _export_graph(recipe: Recipe, tensors: Weights, folder: Path, options: ExportOptions, window: float) -> Exported:
    """Write the model as an ONNX graph, with the other files that the format's runtime needs."""
    program, write = _GRAPH_FORMATS[str(options.kind)]
    if program is SHERPA:
        SHERPA.require("--format sherpa")
    ONNX.require(f"--format {options.kind}")
    parts = onnx_model.load(recipe, tensors, program.name)
    description = Description(
        name=program.name,
        model=recipe["model"],
        precision=options.precision,
        rate=parts.frontend.fs,
        window_seconds=window,
    )
    return write(parts, description, folder)
