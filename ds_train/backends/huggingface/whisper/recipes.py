"""Whisper's recipe: its defaults, and the settings of FunASR's script for it."""

from ds_train.backends.huggingface.recipes import as_the_run_began, parsed_quietly
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

# The default learning rate is lower for a wider model. These are for tiny, base, small, medium and large.
_RATE_UP_TO_WIDTH = {384: 3e-5, 512: 2e-5, 768: 1e-5, 1024: 6e-6}
_PACKED_RATE_UP_TO_WIDTH = _RATE_UP_TO_WIDTH | {384: 4e-5}
_RATE_OF_THE_WIDEST = 5e-6
_PACKED_BETAS = [0.5, 0.999]  # a short run gains from less momentum than Adam's usual 0.9
_BATCH_SIZE_PACKED = 6  # this many sentences about fill one window, and more steps gain more than larger ones
_BATCH_SIZE_UNPACKED = 8

# FunASR's script for Whisper has these under train_conf.
_MOVED_OUT_OF_TRAIN_CONF = {"output_dir": "", "lr": "optim_conf", "warmup_steps": "scheduler_conf"}


class FolderLanguage(str):
    """A `language` that was read from a model's folder, and not given with `--language`."""


def normalize_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe with `output_dir`, `lr` and `warmup_steps` moved from `train_conf` to their usual places.

    If a setting is given in both places, the usual place wins.
    """
    train_conf = recipe.get("train_conf") or {}
    moved = recipe | {"train_conf": without_keys(train_conf, _MOVED_OUT_OF_TRAIN_CONF)}
    for key, section in _MOVED_OUT_OF_TRAIN_CONF.items():
        if key not in train_conf:
            continue
        place = moved
        if section:
            place = moved[section] = dict(moved.get(section) or {})
        value = place.setdefault(key, train_conf[key])
        if value != train_conf[key]:
            usual_name = f"{section}.{key}".lstrip(".")
            log.warning(f"train_conf.{key}={train_conf[key]} is ignored, since {usual_name}={value} is set")
    return moved


def defaults(recipe: Recipe, width: int) -> Recipe:
    """Return the defaults that are particular to Whisper.

    The learning rate depends on the model's `width`. A run that packs has its own batch size and optimizer options.
    """
    packs = _uses_packing(recipe)
    rates = _PACKED_RATE_UP_TO_WIDTH if packs else _RATE_UP_TO_WIDTH
    rate = next((rate for limit, rate in rates.items() if width <= limit), _RATE_OF_THE_WIDEST)
    return {
        "optim_conf": {"lr": rate} | ({"betas": _PACKED_BETAS} if packs else {}),
        "dataset_conf": {"pack": packs, "batch_size": _BATCH_SIZE_PACKED if packs else _BATCH_SIZE_UNPACKED},
    }


def check_for_training(recipe: Recipe) -> None:
    """Raise a UserError if a Whisper recipe has a `model_conf`, or a `batch_type` other than `example`."""
    if options := list(without_keys(recipe.get("model_conf") or {}, ["hub"])):
        raise UserError(f"model_conf.{options[0]} is for FunASR's models. Remove it to tune Whisper.")
    batch_type = recipe["dataset_conf"].get("batch_type", "example")
    if batch_type != "example":
        raise UserError(
            f"dataset_conf.batch_type={batch_type} does not suit Whisper, which pads every clip "
            "to 30 s. Remove it, and give dataset_conf.batch_size in utterances."
        )


def _uses_packing(recipe: Recipe) -> bool:
    """Return `dataset_conf.pack`. If that is not set, a new run packs, and a resumed one carries on as it began."""
    settings = parsed_quietly(recipe)
    if "pack" in settings.dataset_conf.model_fields_set:
        return settings.dataset_conf.pack
    return as_the_run_began(settings, "dataset_conf.pack", if_new=True)
