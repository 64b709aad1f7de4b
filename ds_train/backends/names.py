"""Tells which library a model belongs to from the model's own files, without importing either, which takes seconds."""

import importlib.util
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ds_train.checkpoint.exports import is_for_a_runtime
from ds_train.checkpoint.folder import RECIPE
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log
from ds_train.utils.text import read_text

CONFIG = "config.json"
WHISPER = "whisper"

_ADAPTER_CONFIG = "adapter_config.json"  # peft saves it with a LoRA adapter
_FUNASR_FILES = {RECIPE, "configuration.json"}
_FUNASR_NAME_PREFIX = "whisper-"  # as in Whisper-large-v3
_OWNERS_ON_MODELSCOPE = ("iic/", "damo/")  # their models are in FunASR's format
_OWNERS_ON_HUGGING_FACE = tuple(
    f"{owner}/" for owner in "facebook microsoft nvidia qwen usefulsensors moonshine-ai zai-org".split()
)
_HUB_TIMEOUT_SECONDS = 10


def model_type_of(recipe: Recipe) -> str | None:
    """Return the `model_type` in the config.json of the recipe's `model`, or None if the model is FunASR's.

    A name of the form OWNER/NAME is looked up on Hugging Face only if there is a sign that it is from there.
    """
    name = recipe.get("model")
    if not isinstance(name, str):
        return None
    folder = Path(name).expanduser()
    if is_for_a_runtime(folder):
        raise UserError(f"{name} is an export for serving, which cannot be trained. Give the run that it came from.")
    if folder.is_dir():
        return model_type_in(folder)
    if name.startswith((".", "/", "~")):
        return None
    if "/" not in name:
        may_be_own_class = recipe.get("trust_remote_code") and "remote_code" in recipe
        return WHISPER if name.lower().startswith(_FUNASR_NAME_PREFIX) and not may_be_own_class else None
    if name.lower().startswith("openai/whisper"):  # these are never in FunASR's format, on any hub
        return WHISPER
    revision = recipe.get("model_revision")
    if recipe.get("hub") in ("hf", "huggingface") or (
        names_no_hub(recipe) and _seems_from_hugging_face(name, revision)
    ):
        return _model_type_on_hugging_face(name, revision)
    return None


def names_no_hub(recipe: Recipe) -> bool:
    """Return whether the recipe's `model` is a name of the form OWNER/NAME that could be on either hub."""
    name = recipe.get("model")
    if recipe.get("hub") or not isinstance(name, str) or "/" not in name:
        return False
    return not (name.startswith((".", "/", "~", *_OWNERS_ON_MODELSCOPE)) or Path(name).exists())


def model_type_in(folder: Path) -> str | None:
    """Return the `model_type` of a folder in the format of transformers, or None for any other folder."""
    return _model_type(str(folder), [path.name for path in folder.glob("*")], folder.joinpath)


def hub_name(name: str) -> str:
    """Return the Hugging Face repository for a model name, such as openai/whisper-tiny for Whisper-tiny.

    A name with a slash is returned as it is. The repository is not checked to exist.
    """
    if "/" in name:
        return name
    size = name[len(_FUNASR_NAME_PREFIX) :].lower()
    return f"openai/whisper-{size}".removesuffix("-v1")  # the first large model has no version in its name


def cached_folder(repository: str, revision: str | None) -> Path | None:
    """Return the folder in Hugging Face's cache that holds the repository's config.json, or None."""
    with suppress(ImportError, ValueError, OSError):  # an invalid repository name, or an unreadable cache
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(repository, CONFIG, revision=revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def _seems_from_hugging_face(name: str, revision: str | None) -> bool:
    """Return whether to ask Hugging Face for a name before ModelScope, which is FunASR's usual hub."""
    if name.lower().startswith(_OWNERS_ON_HUGGING_FACE) or name.endswith("-hf") or WHISPER in name.lower():
        return True
    return cached_folder(name, revision) is not None or importlib.util.find_spec("funasr") is None


def _model_type_on_hugging_face(name: str, revision: str | None) -> str | None:
    """Return the `model_type` of a repository, from the hub or else from its cache. No weights are downloaded."""
    try:
        from huggingface_hub import hf_hub_download, model_info

        listing = model_info(name, revision=revision or "main", timeout=_HUB_TIMEOUT_SECONDS).siblings or []
        return _model_type(
            name, [file.rfilename for file in listing], partial(hf_hub_download, name, revision=revision)
        )
    except UserError:
        raise
    except Exception as error:  # a wrong name, or a network or hub failure
        if folder := cached_folder(name, revision):
            return model_type_in(folder)
        if WHISPER in name.lower():  # FunASR cannot train one, and Whisper's back end will report the failure
            return WHISPER
        problem = f"{name} cannot be fetched from Hugging Face ({one_line(error)})"
        if importlib.util.find_spec("funasr") is None:
            raise UserError(
                f"{problem}. Its models need the extra `whisper`, and FunASR's the extra `funasr`."
            ) from error
        log.info(problem)
        return None


def _model_type(name: str, files: Collection[str], path_of: Callable[[str], Path | str]) -> str | None:
    """Return the `model_type` of a model that has these files. Raise a UserError if it is only a LoRA adapter."""
    has_weights = any(file.startswith(("model.", "model-", "pytorch_model")) for file in files)
    if _ADAPTER_CONFIG in files and not has_weights and RECIPE not in files:
        base = _value_in(Path(path_of(_ADAPTER_CONFIG)), "base_model_name_or_path") or "its base model"
        raise UserError(
            f"{name} holds only a LoRA adapter, and not a whole model. Merge it into {base} with peft's "
            "merge_and_unload(), save the result and its processor with save_pretrained(), and give that folder."
        )
    is_funasrs = _FUNASR_FILES.issubset(files) and not any(file.endswith(".safetensors") for file in files)
    if is_funasrs or CONFIG not in files:
        return None
    model_type = _value_in(Path(path_of(CONFIG)), "model_type")
    return str(model_type) if model_type else None


def _value_in(path: Path, key: str) -> Any:
    """Return one value of a JSON file, or None if it is missing or the file is damaged."""
    with suppress(UserError, ValueError, AttributeError):
        return json.loads(read_text(path)).get(key)
    return None
