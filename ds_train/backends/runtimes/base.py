"""What all runtimes share: the description in an export's config.yaml, and transcribing one clip at a time."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt

from ds_train.checkpoint.exports import GRAPH, RUNTIME_KEY, recipe_in
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.metrics.stats import CER
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.dataset import AudioDataset
from ds_train.speech.scoring.decoding import NO_HINTS, Hints
from ds_train.utils.errors import UserError, one_line

FULL_PRECISION = "float32"


class Program(NamedTuple):
    """A runtime's name, the modules that it needs, and the extra of ds-train that installs them."""

    name: str
    modules: tuple[str, ...]
    extra: str

    @property
    def why_missing(self) -> str:
        """A sentence that says how to install the program, or an empty string if it is installed."""
        missing = [module for module in self.modules if importlib.util.find_spec(module) is None]
        if not missing:
            return ""
        return f"{missing[0]} is not installed. Install ds-train's extra `{self.extra}`: pip install '.[{self.extra}]'"

    def require(self, purpose: str) -> None:
        """Raise a UserError that names the extra, unless the program is installed."""
        if self.why_missing:
            raise UserError(f"{purpose} needs {self.name}, and {self.why_missing}")


FASTER_WHISPER = Program("faster-whisper", ("faster_whisper", "ctranslate2"), "ct2")
SHERPA = Program("sherpa-onnx", ("sherpa_onnx", "onnx"), "sherpa")
FUNASR_ONNX = Program("funasr_onnx", ("funasr_onnx", "onnxruntime"), "funasr-onnx")
ONNX = Program("onnxruntime", ("onnxruntime", "onnx"), "onnx")


class Description(BaseModel):
    """The section `runtime` of an export's config.yaml. Only ds-train reads it."""

    name: str  # of the program
    model: str
    precision: str = FULL_PRECISION
    rate: PositiveInt
    mels: PositiveInt | None = None  # if the runtime has to be told
    window_seconds: PositiveFloat = 20.0  # the longest piece of a recording to decode at once

    def with_defaults(self, **decoding: object) -> Recipe:
        """Return the contents of config.yaml: this description, and the default language, task or tags."""
        return {RUNTIME_KEY: self.model_dump(exclude_none=True), **decoding}


class Runtime(ABC):
    """An export in the program that serves it, on the CPU. Once started, it is a `Transcriber`."""

    program: ClassVar[Program]
    weight_file: ClassVar[str] = GRAPH
    primary_metric: ClassVar[str] = CER.name
    device = torch.device("cpu")
    batch_size = 1

    def __init__(self, folder: Path, description: Description) -> None:
        self.folder = folder
        self.description = description
        self.rate = description.rate
        self.threads = torch.get_num_threads()
        self.defaults: Recipe = {}  # the language, task and tags for audio that has none of its own
        self.model: Any = None

    @abstractmethod
    def needed_files(self) -> Sequence[str]:
        """Return the names of the files that the program needs, besides the weights."""

    @abstractmethod
    def build(self) -> Any:
        """Load the export in the program, and return the program's own object for it."""

    @abstractmethod
    def decode(self, samples: np.ndarray, language: str = "", use_itn: bool | None = None) -> str:
        """Return the text of one clip. `language` and `use_itn` are what a corpus states for it, if anything."""

    def read_recipe(self) -> Recipe:
        """Return the export's default language, task and tags, with its weight file as `init_param`."""
        stored = recipe_in(self.folder)
        defaults = {key: stored[key] for key in ("language", "task", "use_itn") if key in stored}
        return defaults | {"init_param": self.weight_file}

    def window_seconds(self, folder: Path) -> float:
        """Return the longest piece of audio, in seconds, to decode at once."""
        return self.description.window_seconds

    def weight_bytes(self) -> int:
        """Return the size of the weights on disk."""
        return sum(path.stat().st_size for path in self.folder.glob(f"{self.weight_file}*"))

    def start(self, recipe: Recipe) -> None:
        """Load the export, to decode with the recipe's language, task and tags.

        Every file must be there, because these programs replace a missing one with a download or a default.
        """
        self.program.require(f"running {self.folder}")
        for name in (self.weight_file, *self.needed_files()):
            if not (self.folder / name).is_file():
                raise UserError(f"{self.folder} has no {name}. Copy the whole folder, or export it again.")
        self.defaults = recipe
        with self._reporting_failure("load"):
            self.model = self.build()

    def open_for_decoding(self, path: Path, settings: Settings) -> AudioDataset:
        """Open a corpus to transcribe."""
        index = ManifestIndex(path, ReadOptions.of(settings.dataset_conf, self.rate))
        check_sample(index, settings.dataset_conf.max_bad_fraction)
        return AudioDataset(index, settings.dataset_conf, self.rate)

    def unload(self) -> None:
        """Free the program's memory."""
        self.model = None

    def transcribe(self, corpus: Corpus[AudioDataset], ids: Sequence[int]) -> dict[int, str]:
        """Return the hypothesis for each utterance id. Utterances that cannot be read are left out."""
        texts = {}
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            text_norm = dataset.index.fields(row).get("with_or_wo_itn", "").strip("<|>")
            use_itn = text_norm == "withitn" if text_norm else None
            with suppress(BadUtterance):
                samples = dataset.samples(row)
                with self._reporting_failure("decode with"):
                    texts[item_id] = self.decode(samples, dataset.language(row), use_itn)
        return texts

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return one hypothesis for each array of samples."""
        with self._reporting_failure("decode with"):
            return [self.decode(samples, hints.language) for samples in clips]

    @contextmanager
    def _reporting_failure(self, action: str) -> Iterator[None]:
        """Turn an error of the program into a UserError. A damaged file can make it fail in any way."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{self.program.name} cannot {action} {self.folder}: {one_line(error)}") from error
