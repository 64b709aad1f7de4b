"""Reads the files of a Whisper's folder, other than its weights, and chooses what is copied from them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, WhisperConfig

from ds_train.backends.huggingface.model_folder import GENERATION_CONFIG, VOCABULARY_FILES, as_json, read_json
from ds_train.backends.names import CONFIG
from ds_train.checkpoint.folder import Assets
from ds_train.utils.errors import UserError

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


def read_config(folder: Path) -> WhisperConfig:
    """Return the network's configuration from the folder's config.json."""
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
    files: dict[str, str | Path] = {CONFIG: as_json(config), GENERATION_CONFIG: as_json(generation)}
    for name, keys in _ALLOWED_KEYS.items():
        if (folder / name).is_file():
            files[name] = as_json(_only(read_json(folder / name), keys))
    return files | {name: folder / name for name in VOCABULARY_FILES if (folder / name).is_file()}


def with_files_for_whisper_cpp(files: Assets, tokenizer: Any) -> Assets:
    """Return the files with what whisper.cpp's converter reads, and transformers no longer saves.

    That is the tokenizer in its older form, and a `max_length` that is the number of the decoder's positions.
    """
    config = json.loads(str(files[CONFIG]))
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary, merges = whole["model"]["vocab"], whole["model"]["merges"]
    added = {each["content"]: each["id"] for each in whole["added_tokens"] if each["content"] not in vocabulary}
    older_form = {
        "vocab.json": as_json(vocabulary),
        "merges.txt": "".join(f"{line}\n" for line in ["#version: 0.2", *map(" ".join, merges)]),
        "added_tokens.json": as_json(added),
    }
    return {**older_form, **files, CONFIG: as_json(config | {"max_length": config["max_target_positions"]})}


def _only(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return the entries with these keys, and filter a nested `feature_extractor` section in the same way."""
    kept = {key: value for key, value in values.items() if key in keys}
    if isinstance(kept.get("feature_extractor"), dict):  # processor_config.json nests its settings
        kept["feature_extractor"] = _only(kept["feature_extractor"], keys)
    return kept


def _config_values(folder: Path) -> dict[str, Any]:
    """Return the entries of the folder's config.json that describe the network."""
    values = read_json(folder / CONFIG)
    own_keys = WhisperConfig().to_dict().keys() - PreTrainedConfig().to_dict().keys()
    return _only(values, {*own_keys, *_SHARED_CONFIG_KEYS})
