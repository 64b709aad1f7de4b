"""Builds the record of a run's settings that its ledger keeps, so that a later start can detect changes."""

import hashlib
import json
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ds_train import distributed
from ds_train.checkpoint.ledger import SettingsRecord, StartRecord
from ds_train.checkpoint.weights import Weights, tie_owners
from ds_train.config.engine_config import EngineConfig
from ds_train.config.recipe import Recipe, flattened, names_overlap
from ds_train.config.setting_classes import COMPARED_BY_CONTENT, SettingClass, class_of, listed_name
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.seeds import fingerprint_of
from ds_train.utils.redaction import redacted

# The parts of a DeepSpeed JSON that change what a step learns. Accumulation and clipping have names in `train_conf`.
_JSON_KEYS = ("optimizer", "scheduler", "fp16", "bf16", "bfloat16", "torch_autocast")
_FILES_SAMPLED = 50
_BYTES_SAMPLED = 2**16


def record_settings(
    given: Recipe, in_effect: Mapping[str, Any], engine_config: EngineConfig, training: Corpus, start: StartRecord
) -> SettingsRecord:
    """Return the record of the settings, data and starting weights that a job trains with.

    Args:
        given: What the user wrote, without defaults and without the base model's own recipe.
        in_effect: The values that the run uses, by dotted name.
        engine_config: The values in its DeepSpeed JSON override `in_effect`, and count as given.
        training: The training data.
        start: The weights that the job starts from.
    """
    from_json = _values_of_json(engine_config)
    values = _compared_by_value({**in_effect, **from_json})
    given_names = [*dict(flattened(given)), *from_json]
    return SettingsRecord(
        values=_as_json(values),
        given=tuple(name for name in values if any(names_overlap(name, each) for each in given_names)),
        files={name: _fingerprint_of_path(value) for name, value in values.items() if _names_a_file(name, value)},
        start=start,
        training_data=training.contents_fingerprint,
        batches_per_step=engine_config.accum_grad * distributed.world_size(),
    )


def as_texts(in_effect: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that a resumed run compares by value, as a dict of dotted names to canonical JSON text."""
    return _as_json(_compared_by_value(in_effect))


def _as_json(values: Mapping[str, Any]) -> dict[str, str]:
    """Return each value as JSON text in which equal values are spelled alike."""
    return {name: json.dumps(_canonical(value), sort_keys=True, default=str) for name, value in values.items()}


def values_in_effect(recipe: Recipe, settings: Settings) -> dict[str, Any]:
    """Return the recipe as a flat dict by dotted name, with the trainer's settings parsed and defaults filled in."""
    values = dict(flattened(recipe)) | dict(flattened(settings.model_dump()))
    return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}


def fingerprint_of_weights(weights: Weights) -> str:
    """Return one hash of the floating-point tensors' values, which does not depend on their names or file format."""
    digests = set()
    for name in set(tie_owners(weights).values()):
        if weights[name].is_floating_point():
            values = weights[name].detach().to(torch.float32).contiguous().reshape(-1).numpy()
            digests.add(hashlib.sha256(values.data).hexdigest())
    return fingerprint_of(*sorted(digests))


def _values_of_json(config: EngineConfig) -> dict[str, Any]:
    """Return, by dotted name, the values in the DeepSpeed JSON that affect training."""
    written = config.json.values
    is_on = [key for key in _JSON_KEYS if key in written and config.json.is_enabled(key) is not False]
    values = dict(flattened({key: written[key] for key in is_on}, "deepspeed_json."))
    if "gradient_accumulation_steps" in written:
        values["train_conf.accum_grad"] = config.accum_grad
    if "gradient_clipping" in written:
        values["train_conf.grad_clip"] = config.grad_clip
    return values


def _compared_by_value(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a resumed run compares by value, with secrets masked."""
    return {
        name: value
        for name, value in redacted(values).items()
        if class_of(name) is not SettingClass.FREE and listed_name(name) not in COMPARED_BY_CONTENT
    }


def _canonical(value: Any) -> Any:
    """Return one form for values that are equal: 1.0 becomes 1, and a tuple becomes a list."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return value


def _names_a_file(name: str, value: object) -> bool:
    """Return whether a setting's value is the path of an existing file or folder.

    A top-level value, as in `optim=adam`, is a class's name even if a folder has that name.
    """
    if "." not in name or not isinstance(value, str) or not value:
        return False
    return os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111  (pathlib raises for a long prompt)


def _fingerprint_of_path(name: str) -> str:
    """Hash a sample of a file, or of the files in a folder. That is enough to recognise it after a move."""
    path = Path(name).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    digest = hashlib.sha256()
    for file in islice(filter(Path.is_file, files), _FILES_SAMPLED):
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in (0, size // 2):
                stream.seek(start)
                digest.update(stream.read(_BYTES_SAMPLED))
    return digest.hexdigest()[:16]
