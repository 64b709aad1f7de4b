"""Tells Whisper from FunASR's models by a name or a folder alone, since importing either library takes seconds."""

import json
from contextlib import suppress
from pathlib import Path

from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.text import read_text

ADAPTER_CONFIG = "adapter_config.json"  # peft saves it with a LoRA adapter

_FUNASRS_PREFIX = "Whisper-"  # as in Whisper-large-v3
_OWNERS_ON_MODELSCOPE = ("iic/", "damo/")  # their Whisper models are in FunASR's format


def names_whisper(recipe: Recipe) -> bool:
    """Return whether the recipe's `model`, on its `hub`, is a Whisper in the format of transformers."""
    name = recipe.get("model")
    if not isinstance(name, str):
        return False
    if Path(name).expanduser().is_dir():
        return is_whisper_folder(Path(name).expanduser())
    if name.startswith((".", "/", "~")):
        return False
    if "/" not in name:
        may_be_own_class = recipe.get("trust_remote_code") and "remote_code" in recipe
        return name.lower().startswith(_FUNASRS_PREFIX.lower()) and not may_be_own_class
    if name.lower().startswith("openai/whisper"):  # never in FunASR's format, whichever hub a FunASR run has used
        return True
    is_on_modelscope = recipe.get("hub") in ("ms", "modelscope") or name.startswith(_OWNERS_ON_MODELSCOPE)
    return "whisper" in name.lower() and not is_on_modelscope


def is_whisper_folder(folder: Path) -> bool:
    """Return whether the folder is for the Whisper back end, which also explains what a lone adapter lacks."""
    if (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("config*")):
        return True
    with suppress(UserError, ValueError, AttributeError):
        return json.loads(read_text(folder / "config.json")).get("model_type") == "whisper"
    return False


def hub_name_of_whisper(name: str) -> str:
    if "/" in name:
        return name
    size = name[len(_FUNASRS_PREFIX) :].lower()
    return f"openai/whisper-{size}".removesuffix("-v1")  # the first large model has no version in its name
