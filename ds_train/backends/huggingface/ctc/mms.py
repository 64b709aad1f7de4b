"""Finds the adapter of one language in an MMS model, whose vocab.json has a vocabulary for each language."""

from pathlib import Path

import safetensors.torch

from ds_train.backends.huggingface.model_folder import extra_file, read_json
from ds_train.checkpoint.weights import Weights
from ds_train.speech.corpus.languages import code_of, wider_code_of
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import warn_once

_DEFAULT_LANGUAGE = "eng"


def adapter_for(folder: Path, language: str | None) -> str | None:
    """Return the name of the adapter for a language, or None if the model has only one vocabulary.

    A language without an adapter gets the model's default one, with a warning.
    """
    path = folder / "vocab.json"
    vocabularies = read_json(path) if path.is_file() else {}
    adapters = [name for name, value in vocabularies.items() if isinstance(value, dict)]
    if not adapters:
        return None
    if language in adapters:
        return language

    for code_for in (code_of, wider_code_of) if language else ():
        names = [name for name in adapters if code_for(name.partition("-")[0]) == code_of(language)]
        if len(names) > 1:
            raise UserError(
                f"language={language} fits several of the model's adapters. Give one of: {', '.join(names)}"
            )
        if names:
            return names[0]
    default = _DEFAULT_LANGUAGE if _DEFAULT_LANGUAGE in adapters else adapters[0]
    cause = f"the model has no adapter for language={language}" if language else "`language` is not set"
    if len(adapters) > 1:
        warn_once(f"{cause}, so the adapter for {default} is used")
    return default


def read_adapter(folder: Path, name: str) -> Weights:
    """Return the tensors of one adapter, with its head. A model on the hub downloads them."""
    path = extra_file(folder, f"adapter.{name}.safetensors")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({one_line(error)}). Copy or download it again.") from error
