"""Looks names up in FunASR's registry, where a user's own classes also go."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import funasr
import torch
from funasr.optimizers import optim_classes
from funasr.register import tables
from funasr.schedulers import scheduler_classes

from ds_train.config.settings import Settings
from ds_train.engine.optimizers import Optimization, fused
from ds_train.errors import UserError, one_line, unknown_name
from ds_train.log import quietly

_TABLES = {
    "model": "model_classes",
    "encoder": "encoder_classes",
    "decoder": "decoder_classes",
    "predictor": "predictor_classes",
    "specaug": "specaug_classes",
    "normalize": "normalize_classes",
    "frontend": "frontend_classes",
    "tokenizer": "tokenizer_classes",
    "dataset": "dataset_classes",
    "dataset_conf.index_ds": "index_ds_classes",
    "dataset_conf.batch_sampler": "batch_sampler_classes",
    "dataset_conf.preprocessor_speech": "preprocessor_classes",
    "dataset_conf.preprocessor_text": "preprocessor_classes",
}


def is_registered(setting: str, name: object) -> bool:
    return name in getattr(tables, _TABLES[setting])


def look_up(setting: str, name: str) -> Any:
    table = getattr(tables, _TABLES[setting])
    if name in table:
        return table[name]
    # FunASR registers a class by importing its module, and keeps quiet when that fails.
    for module, cause in funasr.get_import_errors().items():
        if name.lower() in module.lower().replace("_", "").split("."):
            raise UserError(f"{setting}={name} is not available, because {module} did not import: {cause}")
    raise unknown_name(setting, name, table)


def check_names(recipe: Mapping[str, Any]) -> None:
    """FunASR would fail on a misspelt component with "'NoneType' object is not callable"."""
    for setting in _TABLES:
        section, _, key = setting.rpartition(".")
        value = ((recipe.get(section) or {}) if section else recipe).get(key)
        for name in value.split(",") if isinstance(value, str) else value if isinstance(value, list) else ():
            look_up(setting, name)


def optimization(settings: Settings) -> Optimization:
    if settings.optim not in optim_classes:
        raise unknown_name("optim", settings.optim, optim_classes)
    if settings.scheduler is not None and settings.scheduler not in scheduler_classes:
        raise unknown_name("scheduler", settings.scheduler, scheduler_classes)
    kind, options = optim_classes[settings.optim], settings.optim_conf
    if kind.__module__ == "funasr.optimizers.sgd":  # torch's, but for a default rate, and without the fused kernel
        kind, options = torch.optim.SGD, {"lr": 0.1, **options}
    scheduler = (
        partial(scheduler_classes[settings.scheduler], **settings.scheduler_conf) if settings.scheduler else None
    )
    return Optimization(fused(kind, options), scheduler)


def import_remote_code(recipe: Mapping[str, Any]) -> Path | None:
    """Returns the file. Stock recipes trust code without having any, so only a file that was named must exist."""
    name = str(recipe.get("remote_code", "model")).removesuffix(".py") + ".py"
    places = [Path(name), Path(recipe.get("model_path") or ".") / name]
    path = next((place.resolve() for place in places if place.is_file()), None)
    if path is None:
        if "remote_code" in recipe:
            raise UserError(f"remote_code not found: {name}")
        return None
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return path
    sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        with quietly():
            spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"remote_code {path} failed to import: {one_line(error)}") from error
    return path
