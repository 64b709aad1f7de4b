"""Lays a user's recipe over the one that a pretrained model comes with."""

from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import OmegaConf

from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.utils.log import log

# In each section, a setting that the user gives takes the place of an inherited one that says the same another way.
_REPLACES = (
    ("scheduler_conf", "warmup_steps", "warmup_ratio"),
    ("scheduler_conf", "warmup_ratio", "warmup_steps"),
    ("train_conf", "max_steps", "max_epoch"),
)


def laid_over(base: Recipe, overrides: Recipe) -> Recipe:
    """Sections are merged key by key. What was meant for another optimizer or scheduler is dropped."""
    base = dict(base)
    # Every optimizer takes a rate, and torch's default one would wreck a trained model.
    _drop_options_of_another(base, overrides, "optim", kept=["lr"])
    _drop_options_of_another(base, overrides, "scheduler", kept=[])
    for section, given, inherited in _REPLACES:
        if (overrides.get(section) or {}).get(given) is not None:
            base[section] = without_keys(base.get(section) or {}, [inherited])
    merged: Any = OmegaConf.to_container(OmegaConf.merge(base, overrides))
    return merged


def without_keys(values: Mapping[str, Any], keys: Collection[str]) -> Recipe:
    return {key: value for key, value in values.items() if key not in keys}


def without_settings(recipe: Mapping[str, Any], names: Collection[str]) -> Recipe:
    """Return the recipe without these settings. One in a section is named as `dataset_conf.columns`."""
    kept = without_keys(recipe, names)
    for name in names:
        section, _, key = name.partition(".")
        if key and isinstance(kept.get(section), Mapping):
            kept[section] = without_keys(kept[section], [key])
    return kept


def inheritable(base: Recipe, names: Collection[str], resumed: Recipe) -> Recipe:
    """Return a base model's recipe without the named settings, which describe its own training.

    `resumed` is the stored recipe of the run that is being carried on, or empty. A setting that it shares with the
    base stays, because that run has been using it.
    """
    return without_settings(base, [name for name in names if _value(base, name) != _value(resumed, name)])


def _value(recipe: Recipe, name: str) -> Any:
    section, _, key = name.rpartition(".")
    values = recipe.get(section) if section else recipe
    return values.get(key) if isinstance(values, Mapping) else None


def _drop_options_of_another(base: Recipe, overrides: Recipe, component: str, kept: list[str]) -> None:
    old_name = base.get(component, Settings.model_fields[component].default)
    if overrides.get(component, old_name) == old_name:
        return
    section = f"{component}_conf"
    options = base.get(section) or {}
    base[section] = {key: value for key, value in options.items() if key in kept}
    dropped = without_keys(options, [*kept, *(overrides.get(section) or {})])
    if dropped:
        log.info(f"{component}={overrides[component]} does not take over the model's options for {old_name}: {dropped}")
