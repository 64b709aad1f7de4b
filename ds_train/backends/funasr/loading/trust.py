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
    """Trust remote code for the rest of the process, so that nested models may run their own code when built."""
    global _is_granted
    _is_granted = True


def refuse_own_code(recipe: Mapping[str, Any], how_to_trust: str) -> None:
    """Raise a UserError if a folder's recipe names a `remote_code` file that exists. Only warn if it is missing.

    Ignoring the file would be wrong, because a stock class of the same name might silently be used instead.
    `how_to_trust` is the flag or setting that the error suggests.
    """
    if not recipe.get("remote_code"):
        return
    file = registry.find_remote_code(recipe)
    if file is None:
        warn_once(f"the model names {recipe['remote_code']} as its remote_code, which is not found, and is not used")
        return
    raise UserError(f"the model has code of its own, {file}. Read it, and if you trust it, add {how_to_trust}.")


def refuse_hidden_code(recipe: Mapping[str, Any], how_to_trust: str) -> None:
    """Raise a UserError if building this recipe's model would make FunASR or transformers run the folder's code."""
    reason = next(_settings_that_run_code(recipe), None)
    name = recipe.get("model")
    if registry.is_registered("model", name):
        model_class = registry.look_up("model", str(name))
        if isinstance(model_class, type) and family_of(model_class).runs_folders_code:
            reason = f"model={name}"
    if reason:
        raise UserError(
            f"the model in {recipe.get('model_path')} would run code of its own, because of {reason} in its recipe. "
            f"Read that code, and if you trust it, add {how_to_trust}."
        )


@contextmanager
def guarding_nested_models() -> Iterator[None]:
    """Within the block, apply the trust checks and the cache fallback to models that another model loads.

    Fun-ASR-Nano loads its encoder in that way.
    """
    with Patches() as patches:
        internals.wrap_download(patches, _read_nested_model)
        yield


def _read_nested_model(download_model: Callable[..., Any], **options: Any) -> Any:
    """Fetch a nested model and return its recipe. Unless trust was granted, refuse one that would run code."""
    if options.get("hub") != "openai" and "model_path" not in options and not Path(options["model"]).exists():
        options["model"] = str(hubs.fetch(options))
    if _is_granted:
        return download_model(**options)
    recipe = download_model(**options | {"trust_remote_code": False})
    how_to_trust = f"{FLAG} (to train: {SETTING})"
    refuse_own_code(recipe, how_to_trust)
    refuse_hidden_code(recipe, how_to_trust)
    return recipe


def _settings_that_run_code(recipe: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted name of each setting, at any depth, that trusts remote code or has code for `eval`."""
    for keys, value in needed_files.walk(recipe):
        key = keys[-1] if keys else None
        is_trusting = key == "trust_remote_code" and value
        is_evaluated = key in _EVALUATED_KEYS and not _LIST_OF_NUMBERS.fullmatch(str(value))
        if is_trusting or is_evaluated:
            yield ".".join(key for key in keys if isinstance(key, str))
