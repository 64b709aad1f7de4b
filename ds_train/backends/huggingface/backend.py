"""The `Backend` for Whisper in the format of transformers. It delegates to the other modules of this package."""

from pathlib import Path

import yaml

from ds_train import distributed
from ds_train.backends.base import NEEDS_NO_NEW_TOKENS, Backend, Exported, ExportOptions
from ds_train.backends.huggingface import funasr_format, generation, model_folder, recipes, weights
from ds_train.backends.huggingface.model import WhisperModel
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.backends.huggingface.recipes import LORA_KEYS, PROMPT_KEYS, FolderLanguage, WhisperSettings
from ds_train.checkpoint.folder import NEWEST, RECIPE, RunFolder, has_ledger, write_assets
from ds_train.checkpoint.weights import LibraryWeights, Weights, require_equal
from ds_train.config.recipe import Recipe
from ds_train.config.settings import DEFAULT_OUTPUT_DIR, Settings
from ds_train.engine import runtime
from ds_train.engine.optim.from_config import named_optimization
from ds_train.engine.optim.optimizers import Optimization
from ds_train.utils.errors import UserError

# transformers splits a long recording into windows itself. This limit only bounds the memory for the features.
_WINDOW_SECONDS = 1800.0
_HOW_TO_LOAD = """\
import soundfile
import soxr
from transformers import pipeline

model = pipeline("automatic-speech-recognition", model=".")
channels, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)
samples = soxr.resample(channels.mean(axis=1), rate, model.feature_extractor.sampling_rate)
print(model(samples, generate_kwargs={options}))"""


class WhisperBackend(Backend):
    """Whisper models in the format of transformers, given by a hub name or a folder."""

    primary_metric = "wer"
    own_keys = ("task", "lora_conf")

    def normalize_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the settings that FunASR's Whisper script has in `train_conf` moved out of it."""
        return recipes.normalize_recipe(recipe)

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the model's folder, language and task, and Whisper's defaults, filled in.

        The model is downloaded if needed. All ranks must call it.
        """
        folder = model_folder.find(recipe["model"], recipe.get("model_revision"))
        inherited = recipes.only(recipes.stored_in(folder), PROMPT_KEYS)
        output_dir = Path(str(recipe.get("output_dir", DEFAULT_OUTPUT_DIR)))
        # If the model folder is also the output folder, the stored language was detected by this same run.
        # Inheriting it would look like a changed setting on resume.
        is_own_folder = folder.resolve() == output_dir.resolve()
        if not (inherited.get("language") or is_own_folder) and (language := _only_language(folder)):
            inherited["language"] = language
        width = model_folder.read_config(folder).d_model
        has_bf16 = all(distributed.all_gather_object(not runtime.is_cpu() and runtime.has_fast_bf16()))
        with distributed.together():
            packs = recipes.uses_packing(recipe)
            in_bf16 = recipes.defaults_to_bf16(recipe, on_a_gpu_that_has_it=has_bf16)
        resolved = inherited | recipe | {"model_path": str(folder)}
        return recipes.with_defaults(resolved, width, packs=packs, in_bf16=in_bf16)

    def find_model(self, name: str, hub: str | None = None) -> Path:
        """Return the local folder of a model's path or hub name, downloading it if needed."""
        return model_folder.find(name)

    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of audio, in seconds, to decode at once. It is the same for every Whisper."""
        return _WINDOW_SECONDS

    def read_model_folder(self, folder: Path) -> Recipe:
        """Return a recipe that builds the folder's model, with its stored language, task and LoRA settings."""
        stored = recipes.stored_in(folder)
        recipe: Recipe = {"model": str(folder), "model_path": str(folder)}
        if has_ledger(folder) or stored.keys() & set(PROMPT_KEYS):
            settings = WhisperSettings.of(recipes.only(stored, PROMPT_KEYS))
            recipe["task"] = settings.task
            if language := settings.language or _only_language(folder):
                recipe["language"] = FolderLanguage(language)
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
        return weights.read_pretrained(folder)

    def library_weights(self, output_dir: Path) -> LibraryWeights:
        """Return the name of an output folder's model.safetensors, with the functions that write it and check it."""
        return weights.as_library_weights(WhisperSettings.of(self.read_model_folder(output_dir)).lora)

    def import_remote_code(self, recipe: Recipe) -> None:
        """Do nothing, because Whisper's classes come with transformers."""

    def check_for_training(self, recipe: Recipe) -> None:
        """Raise a UserError if the recipe has settings that do not suit Whisper."""
        recipes.check_for_training(recipe)

    def with_new_tokens(self, recipe: Recipe, words: list[str]) -> Recipe:
        """Raise a UserError, because Whisper's byte-level tokenizer needs no new tokens."""
        raise UserError(NEEDS_NO_NEW_TOKENS)

    def optimization(self, settings: Settings) -> Optimization:
        """Return the factories for the optimizer and the scheduler that the settings name."""
        return named_optimization(settings)

    def build_model(self, recipe: Recipe) -> WhisperModel:
        """Build the recipe's Whisper and its tokenizer, without loading the weights."""
        return WhisperModel(recipe)

    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write a plain Whisper model, with any LoRA merged, into `folder` in the format of transformers or of FunASR.

        Return the code that loads the export, and the checks that it passed. Raise a UserError for the ONNX format.
        """
        if options.kind == "onnx":
            raise UserError("--format onnx is for Paraformer and SenseVoiceSmall, and this model is Whisper")
        recipe = self.read_model_folder(output_dir)
        settings = WhisperSettings.of(recipe)
        plain = weights.merged(tensors, settings.lora)
        config = model_folder.read_config(output_dir)
        prompts = Prompts(output_dir, config, settings)
        decoding = prompts.decoding_defaults(recipe)
        # A multilingual run forces no language, but audio without one was scored with the run's `language`.
        as_scored = generation.with_prompt(decoding, prompts.language_in(decoding) or prompts.language, settings.task)
        if options.kind == "funasr":
            return funasr_format.write(plain, config, prompts, as_scored, folder)

        prompt = {"language": prompts.language and prompts.language.strip("<|>"), "task": settings.task}
        files = model_folder.files_beside_weights(output_dir, decoding)
        write_assets({**files, RECIPE: yaml.safe_dump(prompt)}, folder)
        weights.write_pretrained(plain, folder / model_folder.WEIGHTS, lora=None)
        require_equal(weights.read_pretrained(folder), plain)
        # The README lists these options so that users can change them, and because `pipeline` may override num_beams.
        shown = recipes.only(as_scored, (*PROMPT_KEYS, "num_beams"))
        return Exported(_HOW_TO_LOAD.format(options=shown), checks=["it loads"])


def _only_language(folder: Path) -> str | None:
    """Return the language of a run or of its export, if all the training data was in one language."""
    stored = generation.stored_in(folder)
    return stored.get("language") if generation.CHANGES_KEY in stored else None
