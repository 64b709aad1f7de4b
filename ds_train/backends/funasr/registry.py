"""Looks up classes in FunASR's registry, and imports the `remote_code` that adds a user's own classes to it."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import funasr
import torch
from funasr.optimizers import optim_classes
from funasr.register import tables
from funasr.schedulers import scheduler_classes

from ds_train.backends.funasr.loading import own_code
from ds_train.backends.funasr.loading.own_code import OwnCode, code_file
from ds_train.config.settings import Settings
from ds_train.engine.optim.from_config import named_optimization
from ds_train.engine.optim.optimizers import Optimization
from ds_train.utils.errors import UserError, one_line, unknown_name_error
from ds_train.utils.log import log, quietly

# For each setting that names a class, FunASR's table of such classes.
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
    """Return whether FunASR's registry has a class of this name for a setting, such as `model` or `encoder`."""
    return name in getattr(tables, _TABLES[setting])


def is_stock(registered: Any) -> bool:
    """Return whether a class or a function is FunASR's own, and not a user's."""
    return registered.__module__.startswith("funasr.")


def look_up(setting: str, name: str) -> Any:
    """Return the class that is registered under this name for a setting, or raise a UserError."""
    table = getattr(tables, _TABLES[setting])
    if name in table:
        return table[name]
    # FunASR registers a class by importing its module, and reports nothing if the import fails.
    for module, cause in funasr.get_import_errors().items():
        words_of_module = module.lower().replace("_", "").split(".")
        if name.lower() in words_of_module:
            raise UserError(f"{setting}={name} is not available, because {module} did not import: {cause}")
    raise unknown_name_error(setting, name, table)


def check_names(recipe: Mapping[str, Any]) -> None:
    """Raise a UserError if the recipe names a component that is not registered.

    FunASR itself would fail with "'NoneType' object is not callable".
    """
    for setting in _TABLES:
        for name in _names_given(recipe, setting):
            look_up(setting, name)


def optimization(settings: Settings) -> Optimization:
    """Return the optimizer and the scheduler that the settings name, looked up in FunASR's tables."""
    optimizers = dict(optim_classes)
    if settings.optim == "sgd" and is_stock(optimizers["sgd"]):
        # FunASR's SGD is torch's with a default learning rate, but it does not offer the fused kernel.
        optimizers["sgd"] = torch.optim.SGD
        settings = settings.model_copy(update={"optim_conf": {"lr": 0.1, **settings.optim_conf}})
    return named_optimization(settings, optimizers, scheduler_classes)


def import_remote_code(recipe: Mapping[str, Any]) -> Path | None:
    """Import the recipe's `remote_code` file, and return its path, or None if no such code is used.

    A missing file is an error only if the recipe names it, because stock recipes set `trust_remote_code` without having
    any code.
    """
    path = find_remote_code(recipe)
    if path:
        return _import_unless_it_lacks_lora(path, recipe)
    if "remote_code" in recipe:
        raise UserError(f"remote_code not found: {_name_of_remote_code(recipe)}")
    return None


def find_remote_code(recipe: Mapping[str, Any]) -> Path | None:
    """Return the path of the recipe's `remote_code` file, or None, without importing it.

    The current folder is searched first, and then the model's folder.
    """
    name = _name_of_remote_code(recipe)
    model_folder = Path(recipe.get("model_path") or ".")
    return next((code_file(path) for path in (Path(name), model_folder / name) if path.is_file()), None)


def _name_of_remote_code(recipe: Mapping[str, Any]) -> str:
    """Return the recipe's `remote_code` as a path that ends in .py, or model.py if it is not set."""
    return str(recipe.get("remote_code", "model")).removesuffix(".py") + ".py"


def _import_unless_it_lacks_lora(path: Path, recipe: Mapping[str, Any]) -> Path | None:
    """Import the file and return its path, or return None if FunASR's own model class has to be used instead.

    The model.py beside Fun-ASR-Nano's LoRA script replaces FunASR's class by an older one without LoRA. If the recipe
    does not name that file and trains only LoRA, FunASR's class is put back.
    """
    name = recipe.get("model")
    stock_class = tables.model_classes.get(name)
    _import_file(path)
    uses_lora = (recipe.get("llm_conf") or {}).get("use_lora")
    if not uses_lora or stock_class is None:
        return path
    if issubclass(tables.model_classes[name], stock_class) or "use_lora" in OwnCode.read(path).setting_names:
        return path

    finding = f"the {name} in {path} does not read llm_conf.use_lora"
    if "remote_code" in recipe or not recipe.get("lora_only"):
        log.warning(f"{finding}. With trust_remote_code=false, FunASR's own class is used, which does.")
        return path
    log.warning(f"{finding} and would have nothing to train, so FunASR's own class is used")
    tables.model_classes[name] = stock_class
    return None


def _names_given(recipe: Mapping[str, Any], setting: str) -> list[str]:
    """Return the class names that the recipe gives for a setting.

    A model with two tokenizers lists them, or separates them with a comma.
    """
    section, _, key = setting.rpartition(".")
    if section:
        recipe = recipe.get(section) or {}
    value = recipe.get(key)
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, list):
        return value
    return []


def _import_file(path: Path) -> None:
    """Import a Python file as a module, unless it is already imported, and record which files it opens.

    Its folder is added to `sys.path`, and bytecode is no longer written. Raise a UserError if the import fails.
    """
    already_imported = getattr(sys.modules.get(path.stem), "__file__", None) == str(path)
    if already_imported:
        return
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # Keep __pycache__ out of exports and hub caches. This stays set, because the code may import more later.
    sys.dont_write_bytecode = True
    sys.path.append(str(path.parent))  # for the modules beside it
    sys.modules.setdefault(path.stem, module)
    own_code.install_open_hook()
    try:
        with quietly(), own_code.recording_opened_files():
            spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"remote_code {path} failed to import: {one_line(error)}") from error
