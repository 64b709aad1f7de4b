"""Hugging Face's Whisper as a back end. The work is done in this package's other modules."""

from pathlib import Path

import yaml

from ds_train.backends.base import NEEDS_NO_NEW_TOKENS, Backend, Exported, ExportOptions
from ds_train.backends.huggingface import funasr_format, model_folder, recipes, weights
from ds_train.backends.huggingface.model import WhisperModel
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.backends.huggingface.recipes import LORA_KEYS, PROMPT_KEYS, WhisperSettings
from ds_train.checkpoint.folder import NEWEST, RECIPE, has_ledger, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.engine.named import named_optimization
from ds_train.engine.optimizers import Optimization
from ds_train.errors import UserError

# transformers decodes a long recording by its own windows. This only bounds the memory that its features take.
_WINDOW_SECONDS = 1800.0
_HOW_TO_LOAD = """\
import soundfile
from transformers import pipeline

samples, _ = soundfile.read("speech.wav")  # mono, at 16 kHz
model = pipeline("automatic-speech-recognition", model=".")
print(model(samples, generate_kwargs={prompt}))"""


class WhisperBackend(Backend):
    """Whisper models in the format of transformers, by a hub name or a folder."""

    telling_rate = "wer"
    own_keys = ("task", "lora_conf")

    def in_usual_places(self, recipe: Recipe) -> Recipe:
        return recipes.in_usual_places(recipe)

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        folder = model_folder.find(recipe["model"], recipe.get("model_revision"))
        inherited = recipes.only(recipes.stored_in(folder), PROMPT_KEYS)
        width = model_folder.read_config(folder).d_model
        return recipes.with_defaults(inherited | recipe | {"model_path": str(folder)}, width)

    def find_model(self, name: str, hub: str | None = None) -> Path:
        return model_folder.find(name)

    def window_seconds(self, folder: Path) -> float:
        return _WINDOW_SECONDS

    def read_model_folder(self, folder: Path) -> Recipe:
        stored = recipes.stored_in(folder)
        recipe = recipes.only(stored, PROMPT_KEYS) | {"model": str(folder), "model_path": str(folder)}
        if not has_ledger(folder):
            return recipe | {"init_param": str(folder / model_folder.WEIGHTS)}
        reading = recipes.only(stored.get("dataset_conf") or {}, ("columns", "remeasure", "max_bad_fraction"))
        decoding = recipes.only(stored.get("train_conf") or {}, ("decode_batch_size",))
        recipe |= {"dataset_conf": reading, "train_conf": decoding, "init_param": str(folder / NEWEST)}
        return recipe | recipes.only(stored, LORA_KEYS)

    def read_weights(self, folder: Path, name: str) -> Weights:
        if name != model_folder.WEIGHTS:
            return super().read_weights(folder, name)
        if has_ledger(folder):  # there it is a copy, in which any LoRA has been merged
            return super().read_weights(folder, NEWEST)
        return weights.read_pretrained(folder)

    def import_remote_code(self, recipe: Recipe) -> None:
        return None  # Whisper's classes come with transformers

    def check_for_training(self, recipe: Recipe) -> None:
        recipes.check_for_training(recipe)

    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        raise UserError(NEEDS_NO_NEW_TOKENS)

    def optimization(self, settings: Settings) -> Optimization:
        return named_optimization(settings)

    def build_model(self, recipe: Recipe) -> WhisperModel:
        return WhisperModel(recipe)

    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """LoRA is merged, so that the export is a plain Whisper."""
        if options.kind == "onnx":
            raise UserError("--format onnx is for Paraformer and SenseVoiceSmall, and this model is Whisper")
        recipe = self.read_model_folder(output_dir)
        settings = WhisperSettings.of(recipe)
        plain = weights.merged(tensors, settings.lora)
        config = model_folder.read_config(output_dir)
        prompts = Prompts(output_dir, config, settings)
        if options.kind == "funasr":
            return funasr_format.write(plain, config, prompts, folder)

        prompt = yaml.safe_dump({"language": settings.language, "task": settings.task})
        write_assets({**model_folder.files_beside_weights(output_dir), RECIPE: prompt}, folder)
        weights.write_pretrained(plain, folder / model_folder.WEIGHTS, lora=None)
        require_equal(weights.read_pretrained(folder), plain)
        how_to_load = _HOW_TO_LOAD.format(prompt=prompts.for_generate(prompts.language_of({})))
        return Exported(how_to_load, checks=["it loads"])
