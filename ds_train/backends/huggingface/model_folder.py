"""Finds or downloads a model's folder, and reads and writes its JSON files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from ds_train import distributed
from ds_train.backends.names import CONFIG, cached_folder, hub_name
from ds_train.checkpoint.exports import MODEL_CARD
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import announce, log
from ds_train.utils.text import read_text

GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "normalizer.json")

_PROCESSOR_FILES = """
    tokenizer_config.json special_tokens_map.json preprocessor_config.json processor_config.json chat_template.jinja
    chat_template.json
""".split()
# A repository may hold the same weights in several formats, and only the first that it has is downloaded.
_WEIGHT_PATTERNS = (
    [WEIGHTS, "model-*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"],
)


def find(name: str, revision: str | None = None) -> Path:
    """Return the folder of a model that is given by a path or a hub name.

    A hub's model is downloaded once on each node, into Hugging Face's usual cache. All ranks must call it.
    """
    folder = Path(name).expanduser()
    return distributed.once_per_node(lambda: folder if folder.is_dir() else _download(name, revision))


def extra_file(folder: Path, name: str) -> Path:
    """Return the path of a file that only some runs need. A folder in Hugging Face's cache downloads it now."""
    kind, _, repository = folder.parent.parent.name.partition("--")  # models--OWNER--NAME/snapshots/COMMIT
    if kind == "models" and not (folder / name).is_file():
        try:
            return Path(huggingface_hub.hf_hub_download(repository.replace("--", "/"), name, revision=folder.name))
        except Exception as error:  # a network, hub or disk failure
            raise UserError(f"{name} cannot be fetched from Hugging Face: {one_line(error)}") from error
    if not (folder / name).is_file():
        raise UserError(f"{folder} has no {name}. Download it from the model's page into that folder.")
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, and raise a UserError if it is damaged."""
    with suppress(ValueError):
        values = json.loads(read_text(path))
        if isinstance(values, dict):
            return values
    raise UserError(f"{path} is damaged: it does not hold a JSON object. Copy or download it again.")


def as_json(values: Mapping[str, Any]) -> str:
    """Return the values as the text of a JSON file, indented and with sorted keys."""
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


def _download(name: str, revision: str | None) -> Path:
    """Download a model from Hugging Face, and return its folder. Use the cached copy if the download fails."""
    repository = hub_name(name)
    announce(f"fetching {repository}")
    for patterns in _WEIGHT_PATTERNS:
        wanted = [CONFIG, GENERATION_CONFIG, MODEL_CARD, *_PROCESSOR_FILES, *VOCABULARY_FILES, *patterns]
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
        except Exception as error:  # a wrong name, or a network, hub or disk failure
            # huggingface_hub does not fall back to its cache behind a proxy, or if an optional file is not cached.
            cached = cached_folder(repository, revision)
            if cached and _has_config_and_weights(cached):
                log.info(f"{repository} cannot be fetched from Hugging Face, so the copy in its cache is used")
                return cached
            raise UserError(
                f"model={name} is not a folder, and {repository} cannot be fetched from Hugging Face: {one_line(error)}"
            ) from error
        if _has_config_and_weights(folder):
            return folder
    raise UserError(f"{repository} has no {CONFIG} and weights in the format of transformers")


def _has_config_and_weights(folder: Path) -> bool:
    """Return whether the folder has both config.json and weights."""
    patterns = [pattern for patterns in _WEIGHT_PATTERNS for pattern in patterns]
    return (folder / CONFIG).is_file() and any(any(folder.glob(pattern)) for pattern in patterns)
