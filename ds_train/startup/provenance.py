"""What a run starts from and is trained on, in words that may be published."""

from pathlib import Path

import numpy as np

from ds_train.checkpoint.folder import NEWEST, RECIPE
from ds_train.checkpoint.ledger import Provenance
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import hours
from ds_train.resume.origins import Origins
from ds_train.speech.audio import FRAMES_PER_SECOND
from ds_train.speech.dataset import SpeechDataset


def provenance_of(recipe: Recipe, settings: Settings, training: Corpus[SpeechDataset], origins: Origins) -> Provenance:
    """The recipe is the user's own, in which `model` may still be a hub name."""
    lengths = np.concatenate([dataset.index.audio_len for dataset in training.datasets])[training.usable_ids()]
    return Provenance(
        base=_base_name(recipe) if origins.starts_trained or _names_other_weights(settings) else None,
        utterances=len(lengths),
        hours=hours(lengths),
        longest_seconds=float(lengths.max(initial=0)) / FRAMES_PER_SECOND,
    )


def _names_other_weights(settings: Settings) -> bool:
    """A resumed run does not load them again. And some recipes name their own output, which is not there at first."""
    if not settings.init_param:
        return False
    return Path(settings.init_param).expanduser().resolve() != (settings.output_dir / NEWEST).resolve()


def _base_name(recipe: Recipe) -> str:
    if recipe.get("init_param"):
        weights = Path(recipe["init_param"]).expanduser().absolute()
        if (weights.parent / RECIPE).is_file():
            return weights.parent.name
        return weights.name
    folder = Path(recipe["model"]).expanduser()
    if folder.is_dir():
        return folder.resolve().name
    return recipe["model"]
