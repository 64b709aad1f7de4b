"""What every model of transformers shares: building the network, LoRA, and loading its initial weights."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from transformers.initialization import no_init_weights

from ds_train.backends.base import Exported, SpeechModel
from ds_train.backends.huggingface import weights
from ds_train.backends.huggingface.recipes import TransformersSettings
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.plan import STOCK_SAMPLERS
from ds_train.data.seeds import derive_seed, fingerprint_of, seed_host
from ds_train.engine.shards import with_frozen_weights
from ds_train.model.fast_layers import ONEDNN_LINEAR
from ds_train.model.meta_device import is_on_meta_device, load_weights_into
from ds_train.model.parameters import freeze, tied_names
from ds_train.resume.origins import Origins
from ds_train.speech.checks.vocabulary import Vocabulary
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError, unknown_name_error

# A converter takes a function that writes the plain model into a folder, a precision, and the export's folder.
Converter = Callable[[Callable[[Path], None], str, Path], Exported]

_PIPELINE_EXAMPLE = """\
import soundfile
import soxr
from transformers import pipeline

model = pipeline("automatic-speech-recognition", model=".")
channels, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)
samples = soxr.resample(channels.mean(axis=1), rate, model.feature_extractor.sampling_rate)
print(model(samples{arguments}))"""


class TransformersModel(SpeechModel):
    """A model of transformers, built from the folder that the recipe's `model_path` names."""

    auto_class: ClassVar[Any]  # its `from_pretrained` loads the model
    may_lack: ClassVar[tuple[str, ...]] = ()  # the ends of the names of tensors that `completed` can supply
    converters: ClassVar[Mapping[str, Converter]] = {}  # by the name of their `export --format`
    module: Any

    def __init__(self, recipe: Recipe) -> None:
        """Build the network without its weights, and read its tokenizer and its feature extractor."""
        self.recipe = recipe
        self.folder = Path(recipe["model_path"])
        self.settings = TransformersSettings.of(recipe)
        config = self.read_config(self.folder)
        self.processor = self.read_processor(config)
        self.tokenizer = self.processor.tokenizer
        self.rate: int = self.processor.feature_extractor.sampling_rate

        with no_init_weights():  # every tensor will be loaded, and random initialization is slow
            self.module = self.build_module(config).float()
        self.module.tie_weights()
        if self.settings.lora:
            seed_host(derive_seed(self.settings.seed, "lora"))
            weights.add_lora(self.module, self.settings)
        self.fast_passes = [ONEDNN_LINEAR]
        self.library_weights = weights.as_library_weights(self.settings.lora)

    @classmethod
    @abstractmethod
    def read_config(cls, folder: Path) -> Any:
        """Return the network's configuration from the folder's config.json."""

    @abstractmethod
    def read_processor(self, config: Any) -> Any:
        """Return the object that holds the `tokenizer` and the `feature_extractor`. This may change the config."""

    @classmethod
    def read_pretrained(cls, folder: Path) -> Weights:
        """Return the weights of a model folder, in fp32."""
        return weights.read_pretrained(cls.auto_class, folder, cls.read_config(folder), cls.may_lack)

    @classmethod
    def language_of_lines(cls, recipe: Recipe) -> str | None:
        """Return the language that the training lines state, if the model needs it early. All ranks must call it."""
        return None

    @classmethod
    def fitted_to_data(cls, recipe: Recipe) -> Recipe:
        """Return the recipe with whatever the model must take from the training data. All ranks must call it."""
        return recipe

    @classmethod
    @abstractmethod
    def defaults(cls, recipe: Recipe) -> Recipe:
        """Return the default settings of this kind of model. They must include `optim_conf.lr`."""

    @classmethod
    @abstractmethod
    def check_for_training(cls, recipe: Recipe) -> None:
        """Raise a UserError if the recipe has settings that do not suit this kind of model."""

    @classmethod
    def how_to_load(cls, recipe: Recipe) -> str:
        """Return the lines of Python with which stock transformers runs the export that has this recipe."""
        return pipeline_example()

    def build_module(self, config: Any) -> Any:
        """Return the network for this configuration."""
        return self.auto_class.from_config(config)

    def vocabulary_fingerprint(self) -> str:
        """Return a hash of the tokenizer's tokens and their ids."""
        return fingerprint_of(ascii(sorted(self.tokenizer.get_vocab().items())))

    def vocabularies(self) -> list[Vocabulary]:
        """Return no tokenizers to check, because one that falls back to bytes never loses text."""
        return []

    def run_defining_settings(self, recipe: Recipe) -> dict[str, object]:
        """Return the settings that must not change on resume: those of LoRA."""
        lora = TransformersSettings.of(recipe).lora
        values = lora.model_dump() if lora else {}
        return super().run_defining_settings(recipe) | {f"lora_conf.{name}": value for name, value in values.items()}

    def load_initial_weights(self, settings: Settings, *, resumes: bool) -> Origins:
        """Load `init_param` or the pretrained weights, and return a record of where each tensor came from.

        A resumed run loads no weights here, and records the output folder as the source. A model on the meta device
        loads none either: it gets its parameters and buffers from rank 0.
        """
        origins = Origins(starts_trained=True)
        source = settings.init_param or self.recipe["model"]
        if resumes:
            source = settings.output_dir
        elif not is_on_meta_device(self.module):
            load_weights_into(self.module, self._initial_weights(settings))
        origins.note_loaded(self.module.state_dict(), str(source))
        return origins

    def freeze(self, settings: Settings) -> None:
        """Freeze the parameters that `freeze_param` names."""
        freeze(self.module, settings.freeze_param)

    def read_options(self, settings: Settings) -> ReadOptions:
        """Return the options with which this model's datasets read a corpus."""
        return ReadOptions.of(settings.dataset_conf, self.rate)

    def read_init_param(self, path: Path) -> Weights:
        """Return the weights in the file that `init_param` names."""
        saved = load_weights(path)
        return with_frozen_weights(path, saved) or saved

    def _initial_weights(self, settings: Settings) -> Weights:
        """Read `init_param` or the pretrained weights, and return them under this model's tensor names.

        LoRA tensors that the file lacks are left out, and so keep their initial values. Raise a UserError if the
        weights do not fit the model in any other way.
        """
        source = Path(settings.init_param).expanduser() if settings.init_param else self.folder
        saved = self.read_init_param(source) if settings.init_param else self.completed(self.read_pretrained(source))

        unused = {weights.plain_name(name): tensor for name, tensor in saved.items()}
        tied = tied_names(self.module)  # transformers saves a tied tensor only under its first name
        found = {}
        for name, wanted in self.module.state_dict().items():
            tensor = unused.pop(weights.plain_name(name), None)
            if tensor is not None and tensor.shape == wanted.shape:
                found[name] = tensor
            elif tensor is not None or not (weights.is_lora(name) or name in tied):
                raise UserError(f"{source} has no {name} of shape {tuple(wanted.shape)}, so it does not fit this model")
        if any(map(weights.is_lora, unused)):
            raise UserError(f"{source} has LoRA tensors that this model lacks. Give its folder as `model` instead.")
        return found


def pipeline_example(arguments: str = "") -> str:
    """Return the lines of Python that transcribe a file with `pipeline`, which gets these further `arguments`."""
    return _PIPELINE_EXAMPLE.format(arguments=arguments)


def require_stock_sampler(settings: Settings) -> None:
    """Raise a UserError if the recipe names a user's own batch sampler, which only FunASR's registry can supply."""
    sampler = settings.dataset_conf.batch_sampler
    if sampler not in STOCK_SAMPLERS:
        raise unknown_name_error("dataset_conf.batch_sampler", sampler, STOCK_SAMPLERS)
