"""Tells Whisper from FunASR's models by name or folder, without importing either library, which takes seconds."""

import json
from contextlib import suppress
from pathlib import Path

from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.text import read_text

ADAPTER_CONFIG = "adapter_config.json"  # peft saves it with a LoRA adapter

_FUNASR_NAME_PREFIX = "Whisper-"  # as in Whisper-large-v3
_OWNERS_ON_MODELSCOPE = ("iic/", "damo/")  # their Whisper models are in FunASR's format


def names_whisper(recipe: Recipe) -> bool:
    """Return whether the recipe's `model`, on its `hub`, is a Whisper model in the format of transformers."""
    name = recipe.get("model")
    if not isinstance(name, str):
        return False
    if Path(name).expanduser().is_dir():
        return is_whisper_folder(Path(name).expanduser())
    if name.startswith((".", "/", "~")):
        return False
    if "/" not in name:
        may_be_own_class = recipe.get("trust_remote_code") and "remote_code" in recipe
        return name.lower().startswith(_FUNASR_NAME_PREFIX.lower()) and not may_be_own_class
    if name.lower().startswith("openai/whisper"):  # these are never in FunASR's format, on any hub
        return True
    is_on_modelscope = recipe.get("hub") in ("ms", "modelscope") or name.startswith(_OWNERS_ON_MODELSCOPE)
    return "whisper" in name.lower() and not is_on_modelscope


def is_whisper_folder(folder: Path) -> bool:
    """Return whether a folder holds a Whisper model in the format of transformers.

    A folder with only a LoRA adapter counts too, because the Whisper back end has the error message for it.
    """
    if (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("config*")):
        return True
    with suppress(UserError, ValueError, AttributeError):
        return json.loads(read_text(folder / "config.json")).get("model_type") == "whisper"
    return False


def hub_name_of_whisper(name: str) -> str:
    """Return the Hugging Face repository for a model name, such as openai/whisper-tiny for Whisper-tiny.

    A name with a slash is returned as it is. The repository is not checked to exist.
    """
    if "/" in name:
        return name
    size = name[len(_FUNASR_NAME_PREFIX) :].lower()
    return f"openai/whisper-{size}".removesuffix("-v1")  # the first large model has no version in its name
