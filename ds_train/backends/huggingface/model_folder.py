"""A Whisper model's folder: finding or downloading it, and the files that go beside its weights."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import WhisperConfig

from ds_train import distributed
from ds_train.backends.names import hub_name_of_whisper
from ds_train.checkpoint.folder import Assets
from ds_train.errors import UserError, one_line
from ds_train.log import announce
from ds_train.text import read_text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"

_COPIED_AS_THEY_ARE = """
    generation_config.json preprocessor_config.json processor_config.json tokenizer.json tokenizer_config.json
    special_tokens_map.json added_tokens.json vocab.json merges.txt normalizer.json
""".split()
# A repository may hold the same weights in several formats, of which the first that it has is fetched.
_WEIGHT_PATTERNS = (
    [WEIGHTS, "model-*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"],
)


def find(name: str, revision: str | None = None) -> Path:
    """Collective. A hub's model is downloaded once on each node, into Hugging Face's cache."""
    return distributed.once_per_node(lambda: _find_or_download(name, revision))


def read_config(folder: Path) -> WhisperConfig:
    return WhisperConfig(**_config_values(folder))


def files_beside_weights(folder: Path) -> Assets:
    """Our weights are in fp32, and transformers would round them to the dtype that config.json names."""
    # Private keys are notes of the library's, such as the path that the model was once loaded from.
    values = {key: value for key, value in _config_values(folder).items() if not key.startswith("_")}
    values.pop("torch_dtype", None)
    values["dtype"] = "float32"
    copies = {name: folder / name for name in _COPIED_AS_THEY_ARE if (folder / name).is_file()}
    return {CONFIG: json.dumps(values, indent=2) + "\n", **copies}


def _config_values(folder: Path) -> dict[str, Any]:
    values = json.loads(read_text(folder / CONFIG))
    if values.get("model_type") != "whisper":
        raise UserError(f"{folder / CONFIG} describes a model of type {values.get('model_type')}, and not Whisper")
    return values


def _find_or_download(name: str, revision: str | None) -> Path:
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    repository = hub_name_of_whisper(name)
    announce(f"fetching {repository}")
    for patterns in _WEIGHT_PATTERNS:
        wanted = [CONFIG, *_COPIED_AS_THEY_ARE, *patterns]
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
        except Exception as error:  # of the name, the network, the hub or the disk
            raise UserError(
                f"model={name} is not a folder, and {repository} cannot be fetched from Hugging Face: {one_line(error)}"
            ) from error
        if (folder / CONFIG).is_file() and any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    raise UserError(f"{repository} has no {CONFIG} and weights in the format of transformers")
