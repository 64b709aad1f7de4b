"""The `Backend` for a model in the format of transformers. What depends on the kind of model is left to its class."""

from functools import partial
from pathlib import Path

import yaml

from ds_train import distributed
from ds_train.backends.base import Backend, Exported, ExportOptions
from ds_train.backends.huggingface import model_folder, recipes, weights
from ds_train.backends.huggingface.model import TransformersModel
from ds_train.backends.huggingface.recipes import LORA_KEYS, PROMPT_KEYS, TransformersSettings
from ds_train.backends.huggingface.transcriber import WINDOW_SECONDS
from ds_train.checkpoint.folder import NEWEST, RECIPE, Assets, RunFolder, has_ledger, write_assets
from ds_train.checkpoint.weights import LibraryWeights, Weights, require_equal
from ds_train.config.recipe import Recipe
from ds_train.config.settings import DEFAULT_OUTPUT_DIR, Settings
from ds_train.engine import runtime
from ds_train.engine.optim.from_config import named_optimization
from ds_train.engine.optim.optimizers import Optimization
from ds_train.utils.errors import UserError


class TransformersBackend(Backend):
    """The models of one class of `TransformersModel`, given by a hub name or a folder."""

    primary_metric = "wer"
    own_keys = ("task", "lora_conf")

    def __init__(self, model_class: type[TransformersModel]) -> None:
        self._model_class = model_class

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the model's folder, language and task, and the defaults, filled in.

        The model is downloaded if needed. All ranks must call it.
        """
        folder = model_folder.find(recipe["model"], recipe.get("model_revision"))
        inherited = recipes.only(recipes.stored_in(folder), PROMPT_KEYS)
        output_dir = Path(str(recipe.get("output_dir", DEFAULT_OUTPUT_DIR)))
        # If the model folder is also the output folder, the stored language was detected by this same run.
        # Inheriting it would look like a changed setting on resume.
        is_own_folder = folder.resolve() == output_dir.resolve()
        if not (inherited.get("language") or is_own_folder) and (language := self.taught_language(folder)):
            inherited["language"] = language
        if recipe.get("language") is None and (language := self._model_class.language_of_lines(recipe)):
            recipe = recipe | {"language": language}
        resolved = self._model_class.fitted_to_data(inherited | recipe | {"model_path": str(folder)})
        has_bf16 = all(distributed.all_gather_object(not runtime.is_cpu() and runtime.has_fast_bf16()))
        with distributed.together():
            in_bf16 = recipes.defaults_to_bf16(recipe, on_a_gpu_that_has_it=has_bf16)
            return recipes.with_defaults(resolved, self._model_class.defaults(resolved), in_bf16=in_bf16)

    def taught_language(self, folder: Path) -> str | None:
        """Return the language that a run found in its training data, if the model's files record one."""
        return None

    def find_model(self, name: str, hub: str | None = None) -> Path:
        """Return the local folder of a model's path or hub name, downloading it if needed."""
        return model_folder.find(name)

    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of audio, in seconds, to decode at once."""
        return WINDOW_SECONDS

    def read_model_folder(self, folder: Path) -> Recipe:
        """Return a recipe that builds the folder's model, with its stored language, task and LoRA settings."""
        stored = recipes.stored_in(folder)
        recipe: Recipe = {"model": str(folder), "model_path": str(folder)}
        if has_ledger(folder) or stored.keys() & set(PROMPT_KEYS):
            settings = TransformersSettings.of(recipes.only(stored, PROMPT_KEYS))
            recipe["task"] = settings.task
            if language := settings.language or self.taught_language(folder):
                recipe["language"] = language
        if not has_ledger(folder):
            return recipe | {"init_param": str(folder / model_folder.WEIGHTS)}
        reading = recipes.only(stored.get("dataset_conf") or {}, ("columns", "remeasure", "max_bad_fraction"))
        decoding = recipes.only(stored.get("train_conf") or {}, ("decode_batch_size",))
        recipe |= {"dataset_conf": reading, "train_conf": decoding, "init_param": str(folder / NEWEST)}
        return recipe | recipes.only(stored, LORA_KEYS)

    def read_weights(self, folder: Path, name: str) -> Weights:
        """Read and return all the model's tensors from a weight file of a model folder.

        If an output folder's model.safetensors is asked for, read the checkpoint that it was made from.
        """
        if name != model_folder.WEIGHTS:
            return super().read_weights(folder, name)
        if has_ledger(folder):  # in an output folder this file is only a copy, with any LoRA merged
            made_from = RunFolder(folder).ledger.library_copy
            return super().read_weights(folder, made_from.name if made_from else NEWEST)
        return self._model_class.read_pretrained(folder)

    def library_weights(self, output_dir: Path) -> LibraryWeights:
        """Return the name of an output folder's model.safetensors, with the functions that write it and check it."""
        return weights.as_library_weights(TransformersSettings.of(self.read_model_folder(output_dir)).lora)

    def import_remote_code(self, recipe: Recipe) -> None:
        """Do nothing, because these models' classes come with transformers."""

    def check_for_training(self, recipe: Recipe) -> None:
        """Raise a UserError if the recipe has settings that do not suit the model."""
        recipes.refuse_funasrs_settings(recipe)
        self._model_class.check_for_training(recipe)

    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        """Raise a UserError, because all these models can spell any word of their training text."""
        raise UserError(
            "this model needs no dataset_conf.new_tokens: its tokenizer is byte-level, or takes its characters "
            "from the training text. "
            "Remove the setting, and train on speech that has the words."
        )

    def optimization(self, settings: Settings) -> Optimization:
        """Return the factories for the optimizer and the scheduler that the settings name."""
        return named_optimization(settings)

    def build_model(self, recipe: Recipe) -> TransformersModel:
        """Build the recipe's model and its tokenizer, without loading the weights."""
        return self._model_class(recipe)

    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write a plain model, with any LoRA merged, in the format of transformers, or in another that it offers."""
        converters = self._model_class.converters
        if options.kind and options.kind not in converters:
            others = "".join(f", or use --format {kind}" for kind in converters)
            raise UserError(f"this model cannot be exported with --format {options.kind}. Leave that out{others}.")
        recipe = self.read_model_folder(output_dir)
        settings = TransformersSettings.of(recipe)
        files = {name: output_dir / name for name in RunFolder(output_dir).ledger.assets}
        prompt = {"language": settings.language, "task": settings.task}
        write_plain = partial(self.write_folder, weights.merged(tensors, settings.lora), files, prompt)
        if options.kind:
            return converters[options.kind](write_plain, options.precision, folder)
        write_plain(folder)
        how_to_load = self._model_class.how_to_load(self.read_model_folder(folder))
        return Exported(how_to_load, checks=["it loads"], library="transformers")

    def write_folder(self, plain: Weights, files: Assets, prompt: Recipe, folder: Path) -> None:
        """Write an export's weights, files and config.yaml, and check that transformers loads those weights."""
        write_assets({**files, RECIPE: yaml.safe_dump(prompt)}, folder)
        weights.write_pretrained(plain, folder / model_folder.WEIGHTS, lora=None)
        require_equal(self._model_class.read_pretrained(folder), plain)
