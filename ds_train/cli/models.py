"""Finds and loads the MODEL that `evaluate`, `transcribe` and `prepare` are given."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ds_train import backends
from ds_train.backends import runtimes
from ds_train.backends.runtimes.base import FULL_PRECISION, Runtime
from ds_train.checkpoint.exports import recipe_in
from ds_train.checkpoint.folder import NEWEST, RunFolder, has_ledger
from ds_train.checkpoint.weights import require_matching_shapes
from ds_train.cli.arguments import HUBS
from ds_train.config.parsing import parse_settings
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.monitoring import summary
from ds_train.speech.corpus import languages
from ds_train.speech.scoring.decoding import Transcriber
from ds_train.startup.cuda_flags import set_cuda_flags
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce, log

if TYPE_CHECKING:
    from ds_train.backends.base import Backend, SpeechModel  # it imports DeepSpeed

_NO_LENGTH_LIMITS = {
    "min_source_length": 0,
    "min_target_length": 0,
    "max_source_length": 1e9,
    "max_target_length": 1e9,
    "max_token_length": 1e9,
}
# The keys of a group say the same thing. The second group is SenseVoice's, and the last two are Fun-ASR-Nano's.
_TAG_KEYS = (("task",), ("use_itn", "text_norm"), ("itn",), ("chat_prompt",))
_DATA_KEYS = ("train_data_set_list", "valid_data_set_list")
_OWNERS_ON_ONE_HUB = ("openai/", "iic/", "damo/")  # such a name says its hub, whichever the run used


@dataclass(frozen=True)
class NamedModel:
    """A model that has been found, but not yet built."""

    name: str  # a folder, or a name on a hub
    backend: Backend | Runtime
    folder: Path
    recipe: Recipe
    checkpoint: str | None  # None: the folder's usual weights
    recommended: str | None  # None for a folder that is not a run's

    @property
    def weight_file(self) -> str:
        """The name of the weight file to load: the chosen checkpoint, or else the recipe's `init_param`."""
        return self.checkpoint or Path(self.recipe["init_param"]).name

    @property
    def decoding_settings(self) -> Recipe:
        """The language, task and tags that the model's recipe sets."""
        return _values_set(self.recipe, ["language", *chain(*_TAG_KEYS)])

    @property
    def is_served(self) -> bool:
        """Whether this is an export that another program than torch runs."""
        return isinstance(self.backend, Runtime)

    @property
    def runtime(self) -> str:
        """The name of the program that runs the model."""
        return self.backend.program.name if isinstance(self.backend, Runtime) else "torch"

    @property
    def precision(self) -> str:
        """The type of the weights with which the model decodes."""
        return self.backend.description.precision if isinstance(self.backend, Runtime) else FULL_PRECISION

    @property
    def label(self) -> str:
        """The model's name for messages, with its weight file if one was named or the model is a training run's."""
        if self.checkpoint or self.recommended:
            return str(Path(self.name) / self.weight_file)
        return self.name


@dataclass(frozen=True)
class LoadedModel:
    """A model that is on the device with its weights, ready to decode."""

    model: SpeechModel | Runtime
    settings: Settings
    transcriber: Transcriber
    weight_bytes: int = 0


def split_name(given: str, checkpoint: str | None = None) -> tuple[str, str | None]:
    """Split a command's MODEL argument into (folder or hub name, weight file's name or None).

    Raise a UserError for a wrong path. Nothing is downloaded or loaded.
    """
    path = Path(given).expanduser()
    if path.is_file():
        if not (path.name.startswith(NEWEST) or path.suffix in (".pt", ".safetensors", ".onnx", ".bin")):
            raise UserError(f"{given} is not a model. Give a model's folder, a weight file in one, or a name on a hub.")
        if checkpoint:
            raise UserError(f"{given} is a weight file already, so leave out --checkpoint")
        return split_name(str(path.parent), path.name)
    if path.is_dir():
        return str(path), checkpoint
    if not given or given.startswith((".", "/", "~")) or Path(path.parts[0]).exists() or len(path.parts) > 2:
        raise UserError(f"model folder not found: {given}")
    return given, checkpoint


def find(names: Sequence[tuple[str, str | None]], arguments: argparse.Namespace) -> list[NamedModel]:
    """Locate or download the named models, and give them the same decoding settings. All ranks must call it."""
    stored_hubs = (_stored_hub(Path(name)) for name, _ in names)
    runs_hub = next(filter(None, stored_hubs), None)
    found = []
    for name, checkpoint in names:
        usual_hub = None if name.startswith(_OWNERS_ON_ONE_HUB) else runs_hub
        found.append(find_one(name, checkpoint, arguments.hub or usual_hub))
    _decode_alike(found, arguments.language, arguments.itn)
    return found


def find_one(name: str, checkpoint: str | None = None, hub: str | None = None) -> NamedModel:
    """Locate or download one model, and return it with its checkpoint and its recipe, without length limits.

    Warn if tuning made the model worse.
    """
    if runtime := runtimes.for_folder(Path(name)):
        if checkpoint not in (None, runtime.weight_file):
            raise UserError(
                f"{name} is an export with only one weight file, {runtime.weight_file}, and no {checkpoint}"
            )
        recipe = runtime.read_recipe() | {"dataset_conf": dict(_NO_LENGTH_LIMITS)}
        return NamedModel(name, runtime, Path(name), recipe, checkpoint=None, recommended=None)
    backend = backends.for_model(name, hub)
    folder = backend.find_model(name, hub)
    recipe = backend.read_model_folder(folder)
    recipe["dataset_conf"] = (recipe.get("dataset_conf") or {}) | _NO_LENGTH_LIMITS
    recommended = None
    if has_ledger(folder):
        ledger = RunFolder(folder).ledger
        recommended, _ = summary.recommended(ledger)
        regression = summary.regression_from_start(ledger)
        if regression and not checkpoint:
            log.warning(
                f"{name}: {regression}. This uses the best tuned weights, but {summary.base_name(ledger)} is better."
            )
    return NamedModel(name, backend, folder, recipe, checkpoint or recommended, recommended)


def set_columns(models: Sequence[NamedModel], corpus: Path, given: Mapping[str, str | None]) -> None:
    """Set `dataset_conf.columns`, the names of the corpus's fields, in each model's recipe from the `--column` flags.

    Stored names stay unless a flag replaces them. A stored null, which ignores a field, stays only if the corpus is a
    training or validation set of one of the models.
    """
    own_sets = {path.resolve() for each in models for path in _corpus_paths_of_run(each.folder)}
    for each in models:
        conf = each.recipe["dataset_conf"]
        columns = conf.get("columns") or {}
        if corpus.resolve() not in own_sets:
            columns = {role: name for role, name in columns.items() if name is not None}
        conf["columns"] = {**columns, **given}


def _corpus_paths_of_run(folder: Path) -> list[Path]:
    """Return the paths of the training and validation sets of the run in this folder."""
    stored = recipe_in(folder)
    settings = parse_settings({key: stored[key] for key in _DATA_KEYS if stored.get(key)})
    return [*settings.train_data_set_list, *settings.valid_data_set_list.values()]


def _stored_hub(folder: Path) -> str | None:
    """Return the hub that the recipe of an output folder or an export names, or None."""
    hub = recipe_in(folder).get("hub")
    return hub if hub in HUBS else None


def _decode_alike(models: list[NamedModel], language: str | None, itn: bool | None) -> None:
    """Set the same language, task tags and `dataset_conf.columns` in the recipes of all the models.

    They come from the command line, or else from the first model that has them. Tags are shared only within one back
    end. A tuned model stores these settings, and its base model should not score worse only because it lacks them.
    """
    _share_language(models)
    libraries = {type(each.backend) for each in models if not each.is_served}  # a runtime reads the tags it knows
    if len(libraries) <= 1:  # one library's tags mean nothing to another
        for keys in _TAG_KEYS:
            tags = next(filter(None, (_values_set(each.recipe, keys) for each in models)), {})
            for each in models:
                for key in keys:
                    each.recipe.pop(key, None)
                each.recipe.update(tags)

    columns = next(filter(None, (each.recipe["dataset_conf"].get("columns") for each in models)), None)
    for each in models:
        if columns:
            each.recipe["dataset_conf"]["columns"] = columns
        if language:
            each.recipe["language"] = language
        if itn is not None:
            each.recipe.pop("text_norm", None)
            each.recipe["use_itn"] = itn


def _share_language(models: list[NamedModel]) -> None:
    """Copy the first language that a model's recipe sets to the other recipes, where those models can read it."""
    leader = next((each for each in models if _values_set(each.recipe, ["language"])), None)
    if leader is None:
        return
    language = leader.recipe["language"]
    code = languages.code_of(str(language))
    for each in models:
        own = each.recipe.get("language")
        if own and str(own).isascii() != str(language).isascii():
            continue  # Fun-ASR-Nano names a language in Chinese, and other models cannot read that
        if type(each.backend) is type(leader.backend):
            each.recipe["language"] = language
        elif re.fullmatch("[a-z]{2,3}", code):  # every back end reads a code, but `auto` and the like have none
            each.recipe["language"] = code


def _values_set(recipe: Recipe, keys: Sequence[str]) -> Recipe:
    """Return a dict of those of these keys whose value in the recipe is not None."""
    return {key: recipe[key] for key in keys if recipe.get(key) is not None}


def load(named: NamedModel, batch_size: int | None, *, trusts_code: bool) -> LoadedModel:
    """Build the model and load its weights onto the device, or start an export's runtime.

    A recipe that needs the model's own code is refused unless `trusts_code` is set. Call `start_process` first.
    """
    from ds_train.engine import runtime  # it imports DeepSpeed, which prints unless `start_process` was first

    announce(f"loading {named.label}")
    backend = named.backend
    recipe = named.recipe
    settings = parse_settings(recipe)
    if isinstance(backend, Runtime):
        backend.start(recipe)
        return LoadedModel(backend, settings, backend, backend.weight_bytes())

    set_cuda_flags(settings)
    if trusts_code:
        backend.import_remote_code(recipe)
    else:
        backend.refuse_untrusted_code(recipe)
    model = backend.build_model(recipe)

    transcriber = model.as_transcriber(runtime.device(), batch_size or settings.train_conf.decode_batch_size)
    weights = model.completed(backend.read_weights(named.folder, named.weight_file))
    require_matching_shapes(model.module, weights)
    transcriber.load(weights.items())
    weight_bytes = sum(parameter.nbytes for parameter in model.module.parameters())
    return LoadedModel(model, settings, transcriber, weight_bytes)
