"""Finds out which weights a recipe starts from, so that a resumed run can tell whether they are still the same."""

from contextlib import suppress
from pathlib import Path

from ds_train.backends.base import Backend, SpeechModel
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import SHARDS, StartRecord
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.seeds import fingerprint_of
from ds_train.engine.shards import read_shards
from ds_train.resume.record import fingerprint_of_weights
from ds_train.resume.takeover import ORIGINALS
from ds_train.utils.errors import UserError
from ds_train.utils.redaction import redacted


def record_start(
    given: Recipe, recipe: Recipe, settings: Settings, backend: Backend, model: SpeechModel
) -> StartRecord:
    """Return the ledger's record of the starting weights: their name and, if they can be read, their hash.

    `given` is the user's recipe, and `recipe` is the resolved one.
    """
    start = StartRecord(resumed_from=_outside_checkpoint(settings))
    path = starting_path(recipe, settings)
    if path is None:
        return start.model_copy(update={"fingerprint": ""})
    if is_written_by_the_run(path, settings.output_dir):
        # Some stock scripts name the run's own model.pt, which does not exist at the first start.
        is_first_start = not (path.exists() or RunFolder(settings.output_dir).ledger.resume)
        return start.model_copy(update={"fingerprint": "" if is_first_start else None})

    named = [str(given[key]) for key in ("init_param", "model") if given.get(key)]
    fingerprint = None
    with suppress(UserError):  # a resumed run does not need them, and a new run has already failed to load them
        weights = _read_weights(path, settings, backend, model)
        fingerprint = fingerprint_of(fingerprint_of_weights(weights), settings.scope_map, sorted(settings.excludes))
    found = {
        "name": redacted(named[0]),
        "fingerprint": fingerprint,
        "is_missing": fingerprint is None,
        "paths": tuple(name for name in named if fingerprint and Path(name).expanduser().exists()),
    }
    return start.model_copy(update=found)


def starting_path(recipe: Recipe, settings: Settings) -> Path | None:
    """Return the weight file or the model folder that a resolved recipe starts from. None means random weights."""
    start = settings.init_param or recipe.get("model_path")
    return Path(start).expanduser() if start else None


def is_written_by_the_run(path: Path, output_dir: Path) -> bool:
    """Return whether a path is the output folder, or one of the checkpoints in it."""
    place = path.parent.resolve() / path.name
    if path.is_dir():
        place = path.resolve()
    if not place.is_relative_to(output_dir.resolve()):
        return False
    parts = place.relative_to(output_dir.resolve()).parts
    return not parts or parts[0].startswith(NEWEST) or parts[0] in (SHARDS, ORIGINALS, "model.safetensors")


def with_own_copy_of_a_deleted_base(recipe: Recipe, settings: Settings) -> Recipe:
    """Return the recipe with the output folder as its `model`, if the run's base model folder has been deleted.

    The output folder has copies of everything that a resumed run needs. Any other recipe is returned unchanged, and so
    is one with `max_forgetting`, which needs the starting weights.
    """
    record = RunFolder(settings.output_dir).ledger.settings
    name = recipe.get("model")
    if record is None or name not in record.start.paths or settings.train_conf.max_forgetting is not None:
        return recipe
    if Path(str(name)).expanduser().exists():
        return recipe
    return recipe | {"model": str(settings.output_dir.resolve())}


def _read_weights(path: Path, settings: Settings, backend: Backend, model: SpeechModel) -> Weights:
    """Read the starting weights from a base model's folder, a sharded checkpoint or a weight file."""
    if not settings.init_param:
        return backend.read_weights(path, model.library_weights.name if model.library_weights else NEWEST)
    if path.is_dir():
        return read_shards(path).weights
    return load_weights(path)


def _outside_checkpoint(settings: Settings) -> str:
    """Return `train_conf.resume` if it names a checkpoint outside this run, and otherwise an empty string."""
    resume = settings.train_conf.resume
    if not isinstance(resume, str) or is_written_by_the_run(Path(resume).expanduser(), settings.output_dir):
        return ""
    return redacted(resume)
