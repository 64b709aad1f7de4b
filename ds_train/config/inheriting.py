"""Merges a user's recipe with the one that a pretrained model comes with."""

from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import OmegaConf

from ds_train.config.recipe import Recipe, value_at
from ds_train.config.settings import Settings
from ds_train.utils.log import log

# (section, given, inherited): if the user gives the first setting, the inherited alternative to it is dropped.
_REPLACES = (
    ("scheduler_conf", "warmup_steps", "warmup_ratio"),
    ("scheduler_conf", "warmup_ratio", "warmup_steps"),
    ("train_conf", "max_steps", "max_epoch"),
)


def laid_over(base: Recipe, overrides: Recipe) -> Recipe:
    """Return the recipe `base` merged recursively with `overrides`, which win.

    If the optimizer or the scheduler changes, the old one's options are dropped, except `lr`. So is a setting whose
    alternative is given, such as `max_epoch` for `max_steps`.
    """
    base = dict(base)
    # Every optimizer takes a learning rate, and torch's default would ruin a trained model.
    _drop_options_if_replaced(base, overrides, "optim", kept=["lr"])
    _drop_options_if_replaced(base, overrides, "scheduler", kept=[])
    for section, given, inherited in _REPLACES:
        if (overrides.get(section) or {}).get(given) is not None:
            base[section] = without_keys(base.get(section) or {}, [inherited])
    merged: Any = OmegaConf.to_container(OmegaConf.merge(base, overrides))
    return merged


def without_keys(values: Mapping[str, Any], keys: Collection[str]) -> Recipe:
    """Return a shallow copy of the mapping without these top-level keys."""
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
    """Return the recipe `base` without the settings in `names`, which a new run should not take from a base model.

    `resumed` is the stored recipe of the run being resumed, or empty. A setting that has the same value there is kept,
    because that run has been using it.
    """
    return without_settings(base, [name for name in names if value_at(base, name) != value_at(resumed, name)])


def _drop_options_if_replaced(base: Recipe, overrides: Recipe, component: str, kept: list[str]) -> None:
    """Remove the options of `optim` or `scheduler` from `base`, except `kept`, if `overrides` names another class."""
    old_name = base.get(component, Settings.model_fields[component].default)
    if overrides.get(component, old_name) == old_name:
        return
    section = f"{component}_conf"
    options = base.get(section) or {}
    base[section] = {key: value for key, value in options.items() if key in kept}
    dropped = without_keys(options, [*kept, *(overrides.get(section) or {})])
    if dropped:
        log.info(f"{component}={overrides[component]} does not take over the model's options for {old_name}: {dropped}")
