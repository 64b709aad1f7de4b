"""Finds or downloads a Whisper model's folder, and reads the files other than its weights."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import PreTrainedConfig, WhisperConfig

from ds_train import distributed
from ds_train.backends.names import ADAPTER_CONFIG, hub_name_of_whisper
from ds_train.checkpoint.folder import Assets, has_ledger
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import announce, log
from ds_train.utils.text import read_text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "normalizer.json")
_TOKENIZER_KEYS = """
    tokenizer_class processor_class backend added_tokens_decoder additional_special_tokens extra_special_tokens
    bos_token eos_token pad_token unk_token add_bos_token add_prefix_space errors model_max_length
""".split()
_FEATURE_KEYS = """
    processor_class feature_extractor feature_extractor_type feature_size sampling_rate chunk_length hop_length n_fft
    n_samples nb_max_frames dither padding_side padding_value return_attention_mask
""".split()
# Only these keys are copied. Others may hold paths, notes, code to import, or the base model's language.
_ALLOWED_KEYS = {
    "tokenizer_config.json": _TOKENIZER_KEYS,
    "special_tokens_map.json": _TOKENIZER_KEYS,
    "preprocessor_config.json": _FEATURE_KEYS,
    "processor_config.json": _FEATURE_KEYS,
}
# Of the keys that all of transformers' models share, those that Whisper uses.
_SHARED_CONFIG_KEYS = """
    model_type is_encoder_decoder tie_word_embeddings bos_token_id eos_token_id pad_token_id decoder_start_token_id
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
    return distributed.once_per_node(lambda: _find_or_download(name, revision))


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, and raise a UserError if it is damaged."""
    with suppress(ValueError):
        values = json.loads(read_text(path))
        if isinstance(values, dict):
            return values
    raise UserError(f"{path} is damaged: it does not hold a JSON object. Copy or download it again.")


def read_config(folder: Path) -> WhisperConfig:
    """Return the network's configuration from the folder's config.json. Raise a UserError if it is not Whisper's."""
    return WhisperConfig(**_config_values(folder))


def require_processor_files(folder: Path) -> None:
    """Raise a UserError if the folder has no tokenizer or no feature extractor.

    Checkpoints of transformers' Trainer often lack them.
    """
    has = {path.name for path in folder.iterdir() if path.is_file()}
    if "tokenizer.json" not in has and not {"vocab.json", "merges.txt"} <= has:
        lacking = "tokenizer (tokenizer.json)"
    elif not {"preprocessor_config.json", "processor_config.json"} & has:
        lacking = "feature extractor (preprocessor_config.json)"
    else:
        return
    raise UserError(
        f"{folder} has no {lacking}. Save that of the model that this one was tuned from into the folder: "
        "WhisperProcessor.from_pretrained(BASE_MODEL).save_pretrained(FOLDER)"
    )


def files_beside_weights(folder: Path, generation: Mapping[str, Any]) -> Assets:
    """Return the config, tokenizer and feature files to write into an output folder or an export.

    They are taken from `folder`, with only the keys that loading uses. `generation` becomes generation_config.json.
    """
    # Our weights are in fp32, and transformers would round them to the dtype that config.json names.
    config = _config_values(folder) | {"architectures": ["WhisperForConditionalGeneration"], "dtype": "float32"}
    # generation_config.json has these lists too, and the base model's values here would contradict it.
    config |= {"suppress_tokens": None, "begin_suppress_tokens": None}
    files: dict[str, str | Path] = {CONFIG: _as_json(config), GENERATION_CONFIG: _as_json(generation)}
    for name, keys in _ALLOWED_KEYS.items():
        if (folder / name).is_file():
            files[name] = _as_json(_only(read_json(folder / name), keys))
    return files | {name: folder / name for name in _VOCABULARY_FILES if (folder / name).is_file()}


def _as_json(values: Mapping[str, Any]) -> str:
    """Return the values as the text of a JSON file, indented and with sorted keys."""
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


def _only(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return the entries with these keys, and filter a nested `feature_extractor` section in the same way."""
    kept = {key: value for key, value in values.items() if key in keys}
    if isinstance(kept.get("feature_extractor"), dict):  # processor_config.json nests its settings
        kept["feature_extractor"] = _only(kept["feature_extractor"], keys)
    return kept


def _config_values(folder: Path) -> dict[str, Any]:
    """Return the entries of the folder's config.json that describe the network."""
    values = read_json(folder / CONFIG)
    if values.get("model_type") != "whisper":
        raise UserError(f"{folder / CONFIG} describes a model of type {values.get('model_type')}, and not Whisper")
    own_keys = WhisperConfig().to_dict().keys() - PreTrainedConfig().to_dict().keys()
    return _only(values, {*own_keys, *_SHARED_CONFIG_KEYS})


def _find_or_download(name: str, revision: str | None) -> Path:
    """Return the model's local folder, downloading it if needed. Refuse a folder with only a LoRA adapter."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, revision)
    if (folder / ADAPTER_CONFIG).is_file() and not (_has_config_and_weights(folder) or has_ledger(folder)):
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        raise UserError(
            f"{name} holds only a LoRA adapter, and not a whole model. Merge it into {base} with peft's "
            "merge_and_unload(), save the result and its processor with save_pretrained(), and give that folder."
        )
    return folder


def _download(name: str, revision: str | None) -> Path:
    """Download a model from Hugging Face, and return its folder. Use the cached copy if the download fails."""
    repository = hub_name_of_whisper(name)
    announce(f"fetching {repository}")
    for patterns in (*_WEIGHT_PATTERNS, [ADAPTER_CONFIG]):
        wanted = [CONFIG, GENERATION_CONFIG, *_ALLOWED_KEYS, *_VOCABULARY_FILES, *patterns]
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
        except Exception as error:  # a wrong name, or a network, hub or disk failure
            # huggingface_hub does not fall back to its cache behind a proxy, or if an optional file is not cached.
            if cached := _find_in_cache(repository, revision):
                log.info(f"{repository} cannot be fetched from Hugging Face, so the copy in its cache is used")
                return cached
            raise UserError(
                f"model={name} is not a folder, and {repository} cannot be fetched from Hugging Face: {one_line(error)}"
            ) from error
        if _has_config_and_weights(folder) or (folder / ADAPTER_CONFIG).is_file():
            return folder
    raise UserError(f"{repository} has no {CONFIG} and weights in the format of transformers")


def _find_in_cache(repository: str, revision: str | None) -> Path | None:
    """Return the model's folder in Hugging Face's cache, or None if its config or weights are not there."""
    with suppress(ValueError, OSError):  # an invalid repository name, or an unreadable cache
        config = huggingface_hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
        if isinstance(config, str) and _has_config_and_weights(Path(config).parent):
            return Path(config).parent
    return None


def _has_config_and_weights(folder: Path) -> bool:
    """Return whether the folder has both config.json and weights."""
    patterns = [pattern for patterns in _WEIGHT_PATTERNS for pattern in patterns]
    return (folder / CONFIG).is_file() and any(any(folder.glob(pattern)) for pattern in patterns)
