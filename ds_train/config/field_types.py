"""Pydantic types for settings that a recipe may write in several ways. Each converts all of them to one form."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError

DEFAULT_SET = "valid"  # the name of a validation set that was given without one


def _names(value: object) -> object:
    """Convert "a,b" to a list of names. None, "None" and "null" become an empty list."""
    if value is None:
        return []
    if not isinstance(value, str):
        return value
    if value.lower() in ("none", "null"):
        return []
    names = [name.strip() for name in value.split(",")]
    return [name for name in names if name]


def _scope_pairs(value: object) -> object:
    """Convert `scope_map`, a flat list of prefixes, to (file, model) pairs. "None" is the empty prefix."""
    if isinstance(value, str) and "," in value:
        value = value.split(",")  # an empty name is a prefix too, and `_names` would drop it from a string
    names = _names(value)
    if not isinstance(names, list) or len(names) % 2 != 0:
        raise ValueError("give pairs of prefixes: the file's, then the model's")

    prefixes = []
    for name in names:
        prefix = str(name).strip()
        if prefix.lower() == "none":
            prefix = ""
        prefixes.append(prefix)
    file_prefixes = prefixes[::2]
    model_prefixes = prefixes[1::2]
    return list(zip(file_prefixes, model_prefixes, strict=True))


def _training_sets(value: object) -> object:
    """Convert one manifest, or a list of them, to `{path: repeat factor}`. Return any other value unchanged.

    The repeat factor is the number of times that the path is listed.
    """
    if isinstance(value, str | Path):
        return {value: 1}
    if isinstance(value, list):
        return Counter(map(str, value))
    return value


def _validation_sets(value: object) -> object:
    """Convert one manifest, or a list of them, to `{name: path}`. Return a mapping unchanged.

    A single manifest is named "valid". Those in a list are named by file stem, or by whole path if stems repeat.
    """
    if isinstance(value, list):
        by_stem = {Path(str(path)).stem: path for path in value}
        if len(by_stem) == len(value):
            return by_stem
        return {str(path): path for path in value}  # as with a/dev.jsonl and b/dev.jsonl
    if isinstance(value, Mapping):
        return value
    if not value:
        return {}
    return {DEFAULT_SET: value}


def _options(value: object) -> object:
    """Convert None, which is how YAML reads an empty section, to an empty dict."""
    return value or {}


def _column_names(value: object) -> object:
    """Check and return the value of `dataset_conf.columns`, in which `source` and `target` may not be null."""
    if not isinstance(value, Mapping):
        return _options(value)
    for role in ("source", "target"):
        if role in value and value[role] is None:
            raise ValueError(f"{role} needs a column, and cannot be null")
    if "source" in value and value["source"] == value.get("target"):
        raise ValueError("source and target need a column each")
    return value


def _number_or_auto(value: object) -> int | str:
    """Parse a positive integer or "auto". A plain pydantic union would report a mistake once for each type."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(PositiveInt).validate_python(value)
    except ValidationError as error:
        raise ValueError("should be a whole number of at least 1, or auto") from error


Names = Annotated[list[str], BeforeValidator(_names)]
Options = Annotated[dict[str, Any], BeforeValidator(_options)]
_RepeatFactor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ColumnNames = Annotated[
    dict[Literal["source", "target", "key", "start", "end", "duration", "channel", "language"], str | None],
    BeforeValidator(_column_names),
]
TrainingSets = Annotated[dict[Path, _RepeatFactor], BeforeValidator(_training_sets)]
ValidationSets = Annotated[dict[str, Path], BeforeValidator(_validation_sets)]
ScopePairs = Annotated[list[tuple[str, str]], BeforeValidator(_scope_pairs)]
NumberOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_number_or_auto)]
