"""Keeps a model folder from running code, or installing packages, unless the user has said that they trust it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_train.backends.funasr import internals, registry
from ds_train.backends.funasr.families import family_of
from ds_train.backends.funasr.loading import hubs, needed_files
from ds_train.utils.errors import UserError
from ds_train.utils.log import warn_once
from ds_train.utils.patching import Patches

FLAG = "--trust-remote-code"
SETTING = "++trust_remote_code=true"

_EVALUATED_KEYS = ("feature_encoder_spec", "conv_feature_layers")  # FunASR gives their text to Python's `eval`
_LIST_OF_NUMBERS = re.compile(r"[0-9\s\[\](),+*]*")

_is_granted = False


def grant() -> None:
    """Let the models that this process builds from now on run the code of the models that are nested in them."""
    global _is_granted
    _is_granted = True


def refuse_own_code(recipe: Mapping[str, Any], cure: str) -> None:
    """Refuse a folder's recipe that comes with `remote_code`, since a stock class of the same name may stand in."""
    if not recipe.get("remote_code"):
        return
    file = registry.find_remote_code(recipe)
    if file is None:
        warn_once(f"the model names {recipe['remote_code']} as its remote_code, which is not found, and is not used")
        return
    raise UserError(f"the model has code of its own, {file}. Read it, and if you trust it, add {cure}.")


def refuse_hidden_code(recipe: Mapping[str, Any], cure: str) -> None:
    """Refuse a folder's recipe with which FunASR or transformers would run code as they build the model."""
    reason = next(_settings_that_run_code(recipe), None)
    name = recipe.get("model")
    if registry.is_registered("model", name):
        model_class = registry.look_up("model", str(name))
        if isinstance(model_class, type) and family_of(model_class).runs_folders_code:
            reason = f"model={name}"
    if reason:
        raise UserError(
            f"the model in {recipe.get('model_path')} would run code of its own, because of {reason} in its recipe. "
            f"Read that code, and if you trust it, add {cure}."
        )


@contextmanager
def guarding_nested_models() -> Iterator[None]:
    """Apply the same rules, and the hubs' caches, to a model that another loads, such as Fun-ASR-Nano's encoder."""
    with Patches() as patches:
        internals.wrap_download(patches, _read_nested_model)
        yield


def _read_nested_model(download_model: Callable[..., Any], **options: Any) -> Any:
    if options.get("hub") != "openai" and "model_path" not in options and not Path(options["model"]).exists():
        options["model"] = str(hubs.fetch(options))
    if _is_granted:
        return download_model(**options)
    recipe = download_model(**options | {"trust_remote_code": False})
    cure = f"{FLAG} (to train: {SETTING})"
    refuse_own_code(recipe, cure)
    refuse_hidden_code(recipe, cure)
    return recipe


def _settings_that_run_code(recipe: Mapping[str, Any]) -> Iterator[str]:
    for keys, value in needed_files.walk(recipe):
        key = keys[-1] if keys else None
        is_trusting = key == "trust_remote_code" and value
        is_evaluated = key in _EVALUATED_KEYS and not _LIST_OF_NUMBERS.fullmatch(str(value))
        if is_trusting or is_evaluated:
            yield ".".join(key for key in keys if isinstance(key, str))
