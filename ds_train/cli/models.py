"""Finds and loads the MODEL that `evaluate` and `transcribe` are given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ds_train import backends
from ds_train.checkpoint import summary
from ds_train.checkpoint.folder import NEWEST, RunFolder, has_ledger
from ds_train.checkpoint.weights import require_fit
from ds_train.config.parsing import parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.errors import UserError
from ds_train.log import announce, log
from ds_train.speech.decoding import SpeechDecoder

if TYPE_CHECKING:
    from ds_train.backends.base import Backend, SpeechModel  # it imports DeepSpeed

_NO_LENGTH_LIMITS = {"max_source_length": 1e9, "max_target_length": 1e9, "max_token_length": 1e9}


@dataclass(frozen=True)
class NamedModel:
    """A model that has been found, but not yet built."""

    name: str  # a folder, or a name on a hub
    backend: Backend
    folder: Path
    recipe: Recipe
    checkpoint: str | None  # None: the folder's usual weights
    advised: str | None  # None for a folder that is not a run's

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def weight_file(self) -> str:
        return self.checkpoint or Path(self.recipe["init_param"]).name

    @property
    def label(self) -> str:
        if self.checkpoint or self.advised:
            return str(Path(self.name) / self.weight_file)
        return self.name

    @property
    def passes_over_advice(self) -> bool:
        """Whether its weights are the newest by default, and others are advised."""
        if self.checkpoint or not self.advised:
            return False
        return not summary.is_newest(RunFolder(self.folder).ledger, self.advised)


@dataclass(frozen=True)
class LoadedModel:
    """It is on the device, with its weights."""

    model: SpeechModel
    settings: Settings
    decoder: SpeechDecoder


def split_name(given: str, checkpoint: str | None = None) -> tuple[str, str | None]:
    """The folder or the hub name, and the weight file if one is named. It is quick, and refuses a wrong path."""
    path = Path(given).expanduser()
    if path.is_file():
        if not (path.name.startswith(NEWEST) or path.suffix in (".pt", ".safetensors", ".onnx")):
            raise UserError(f"{given} is not a model. Give a model's folder, a weight file in one, or a name on a hub.")
        if checkpoint:
            raise UserError(f"{given} is a weight file already, so leave out --checkpoint")
        return split_name(str(path.parent), path.name)
    if path.is_dir():
        if (path / "model.onnx").is_file() and not (path / NEWEST).is_file():
            raise UserError(f"{given} is an ONNX export, which funasr_onnx runs. Give the folder that it was made of.")
        return str(path), checkpoint
    if not given or given.startswith((".", "/", "~")) or Path(path.parts[0]).exists() or len(path.parts) > 2:
        raise UserError(f"model folder not found: {given}")
    return given, checkpoint


def find(name: str, checkpoint: str | None, *, takes_advised: bool) -> NamedModel:
    """Collective."""
    backend = backends.for_model(name)
    folder = backend.find_model(name)
    recipe = backend.read_model_folder(folder)
    recipe["dataset_conf"] = (recipe.get("dataset_conf") or {}) | _NO_LENGTH_LIMITS
    advised = None
    if has_ledger(folder):
        advised, _ = summary.recommended(RunFolder(folder).ledger)
    if takes_advised:
        checkpoint = checkpoint or advised
    return NamedModel(name, backend, folder, recipe, checkpoint, advised)


def load(named: NamedModel, batch_size: int | None, *, trusts_code: bool) -> LoadedModel:
    """Call `start_process` first."""
    from ds_train.engine import runtime  # it imports DeepSpeed, which prints unless `start_process` was first

    announce(f"loading {named.label}")
    backend = named.backend
    recipe = named.recipe
    if trusts_code:
        backend.import_remote_code(recipe)
    elif "remote_code" in recipe:
        log.warning(f"the model was trained with {recipe['remote_code']}, which only --trust-remote-code imports")
    settings = parse_settings(recipe)
    model = backend.build_model(recipe)

    transcriber = model.as_transcriber(runtime.device(), batch_size or settings.train_conf.decode_batch_size)
    weights = backend.read_weights(named.folder, named.weight_file)
    require_fit(model.module, weights)
    transcriber.load(weights.items())
    return LoadedModel(model, settings, SpeechDecoder(transcriber, settings.seed))
