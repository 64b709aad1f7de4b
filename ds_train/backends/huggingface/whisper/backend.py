"""The `Backend` for Whisper: what differs from the other models of transformers."""

from functools import partial
from pathlib import Path

from ds_train.backends.base import Exported, ExportOptions
from ds_train.backends.huggingface import recipes, weights
from ds_train.backends.huggingface.backend import TransformersBackend
from ds_train.backends.huggingface.model import pipeline_example
from ds_train.backends.huggingface.recipes import PROMPT_KEYS, TransformersSettings
from ds_train.backends.huggingface.whisper import ct2_format, files, funasr_format, generation
from ds_train.backends.huggingface.whisper.model import WhisperModel
from ds_train.backends.huggingface.whisper.prompts import Prompts
from ds_train.backends.huggingface.whisper.recipes import FolderLanguage, normalize_recipe
from ds_train.backends.runtimes.base import FASTER_WHISPER, Description
from ds_train.checkpoint.weights import Weights
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError

# transformers splits a long recording into windows itself. This limit only bounds the memory for the features.
_WINDOW_SECONDS = 1800.0


class WhisperBackend(TransformersBackend):
    """Whisper models in the format of transformers, given by a hub name or a folder."""

    def __init__(self) -> None:
        super().__init__(WhisperModel)

    def normalize_recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the settings that FunASR's Whisper script has in `train_conf` moved out of it."""
        return normalize_recipe(recipe)

    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of audio, in seconds, to decode at once. It is the same for every Whisper."""
        return _WINDOW_SECONDS

    def read_model_folder(self, folder: Path) -> Recipe:
        """Return a recipe that builds the folder's model, and whose language is marked as the folder's own."""
        recipe = super().read_model_folder(folder)
        if "language" in recipe:
            recipe["language"] = FolderLanguage(recipe["language"])
        return recipe

    def taught_language(self, folder: Path) -> str | None:
        """Return the language of a run or of its export, if all the training data was in one language."""
        stored = generation.stored_in(folder)
        return stored.get("language") if generation.CHANGES_KEY in stored else None

    def export(self, output_dir: Path, tensors: Weights, folder: Path, options: ExportOptions) -> Exported:
        """Write a plain Whisper model, with any LoRA merged, for transformers, FunASR or faster-whisper.

        Return the code that loads the export, and the checks that it passed. Raise a UserError for another format.
        """
        if options.kind not in (None, "funasr", "ct2"):
            raise UserError(f"--format {options.kind} is for other models, and this model is Whisper: use --format ct2")
        recipe = self.read_model_folder(output_dir)
        settings = TransformersSettings.of(recipe)
        plain = weights.merged(tensors, settings.lora)
        config = files.read_config(output_dir)
        prompts = Prompts(output_dir, config, settings)
        decoding = prompts.decoding_defaults(recipe)
        # A multilingual run forces no language, but audio without one was scored with the run's `language`.
        as_scored = generation.with_prompt(decoding, prompts.language_in(decoding) or prompts.language, settings.task)
        if options.kind == "funasr":
            return funasr_format.write(plain, config, prompts, as_scored, folder)

        prompt = {"language": prompts.language and prompts.language.strip("<|>"), "task": settings.task}
        if options.kind == "ct2":
            ct2_format.require_exportable(config, prompts)
            to_convert = files.files_beside_weights(output_dir, ct2_format.for_converter(decoding, config))
            description = Description(
                name=FASTER_WHISPER.name,
                model="Whisper",
                precision=options.precision,
                rate=prompts.feature_extractor.sampling_rate,
                window_seconds=_WINDOW_SECONDS,
            )
            write_plain = partial(self.write_folder, plain, to_convert, prompt)
            return ct2_format.write(write_plain, prompts, as_scored, description, folder)

        beside = files.with_files_for_whisper_cpp(files.files_beside_weights(output_dir, decoding), prompts.tokenizer)
        self.write_folder(plain, beside, prompt, folder)
        # The README lists these options so that users can change them, and because `pipeline` may override num_beams.
        shown = recipes.only(as_scored, (*PROMPT_KEYS, "num_beams"))
        return Exported(pipeline_example(f", generate_kwargs={shown}"), checks=["it loads"], library="transformers")
