"""Describes a run's base model and training data for an export's README, without paths of this machine."""

from pathlib import Path

import numpy as np

from ds_train.backends.names import CONFIG
from ds_train.checkpoint.folder import NEWEST, RECIPE
from ds_train.checkpoint.ledger import Provenance
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced, hours
from ds_train.monitoring import licenses
from ds_train.resume.origins import Origins
from ds_train.speech.audio.reading import FRAMES_PER_SECOND
from ds_train.speech.corpus import languages
from ds_train.speech.dataset import SpeechDataset

_LINES_SAMPLED = 1000


def provenance_of(
    recipe: Recipe,
    resolved: Recipe,
    settings: Settings,
    training: Corpus[SpeechDataset],
    origins: Origins,
    base_window: float | None,
    sets_without_spaces: list[str],
) -> Provenance:
    """Return a record of the base model's name and audio window, and of the size of the training data.

    `recipe` is the user's own, in which `model` may still be a hub name. `resolved` has that model's folder.
    """
    lengths = np.concatenate([dataset.index.audio_len for dataset in training.datasets])[training.usable_ids()]
    base = None
    if origins.starts_trained or _has_outside_init_param(settings):
        base = _base_name(recipe)
    elif origins.sources:
        base = "pretrained parts, such as an encoder or an LLM"
    return Provenance(
        base=base,
        base_window_seconds=base_window,
        base_license=_base_license(recipe, resolved),
        languages=_languages(resolved, training),
        utterances=len(lengths),
        hours=hours(lengths),
        longest_seconds=float(lengths.max(initial=0)) / FRAMES_PER_SECOND,
        sets_without_spaces=tuple(sets_without_spaces),
    )


def _base_license(recipe: Recipe, resolved: Recipe) -> str | None:
    """Return the licence of the model folder that the starting weights are in, if it states one."""
    if not recipe.get("init_param"):
        return licenses.stated_in(Path(resolved["model_path"])) if resolved.get("model_path") else None
    folder = Path(recipe["init_param"]).expanduser().parent
    is_model_folder = any((folder / name).is_file() for name in (RECIPE, CONFIG))  # not, say, a project with a README
    return licenses.stated_in(folder) if is_model_folder else None


def _languages(recipe: Recipe, training: Corpus[SpeechDataset]) -> tuple[str, ...]:
    """Return the codes of the languages that a sample of the training lines state, or else the recipe does."""
    default = "no" if recipe.get("language") is False else str(recipe.get("language") or "")  # YAML's Norwegian
    labels = {
        languages.stated_in(dataset.index.fields(row)) or default
        for dataset in training.datasets
        for row in evenly_spaced(len(dataset), _LINES_SAMPLED)
    }
    return tuple(sorted(set(filter(None, map(languages.standard_code_of, labels)))))


def _has_outside_init_param(settings: Settings) -> bool:
    """Return whether `init_param` is set, and is not the run's own model.pt.

    This also works for a resumed run, which does not load `init_param`. Some recipes name their own output, which does
    not exist at the first start.
    """
    if not settings.init_param:
        return False
    return Path(settings.init_param).expanduser().resolve() != (settings.output_dir / NEWEST).resolve()


def _base_name(recipe: Recipe) -> str:
    """Return a name for the starting weights that can be published: a hub name, or a file's or folder's name.

    `init_param` comes before `model`. A weight file in a model folder gets that folder's name.
    """
    if recipe.get("init_param"):
        weights = Path(recipe["init_param"]).expanduser().absolute()
        if (weights.parent / RECIPE).is_file():
            return weights.parent.name
        return weights.name
    folder = Path(recipe["model"]).expanduser()
    if folder.is_dir():
        return _model_name_of_folder(folder.resolve())
    return recipe["model"]


def _model_name_of_folder(folder: Path) -> str:
    """Return a model folder's name, or its hub name if it is in Hugging Face's cache.

    That cache keeps a model in models--OWNER--NAME/snapshots/HASH.
    """
    kind, _, name = folder.parent.parent.name.partition("--")
    if kind == "models" and folder.parent.name == "snapshots":
        return name.replace("--", "/")
    return folder.name
