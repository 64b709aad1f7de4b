"""Reads a user's DeepSpeed JSON, and gives typed access to its values."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import read_text

T = TypeVar("T")

# The shipped files are beside this one in a wheel, and at the top of a checkout.
_SHIPPED_FOLDERS = (Path(__file__).parent / "ds_configs", Path(__file__).parents[2] / "ds_configs")
_BOOLEAN_OR_NUMBER = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?")
# Where infinity means "no limit" or "never".
_MAY_BE_INFINITE = ("gradient_clipping", "optimizer.params.t0", "optimizer.params.step_sizes[1]")
_HOLDS_TEXT = re.compile(r".*(name|path|file|dir|project|group|team)")  # the value of such a key may be the word "nan"


class ZeroJson:
    """The contents of a DeepSpeed JSON. Its errors and warnings name the file."""

    def __init__(self, as_written: dict[str, Any], name: str = "") -> None:
        self.name = name
        self.as_written = as_written
        self.values: dict[str, Any] = _normalised(as_written)
        for key, value in _entries(as_written):
            if _is_invalid_number(key, value):
                raise UserError(f"{name}: {key}={value} is not a finite number; give one, or remove the key")

    @classmethod
    def read(cls, name: str) -> "ZeroJson":
        """Read a JSON from a path, or by the name of a shipped file such as `zero2`.

        Raise a UserError if it is invalid.
        """
        path = _find_json(name)
        try:
            values = json.loads(read_text(path), object_pairs_hook=partial(_without_duplicates, path))
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
        except RecursionError:
            raise UserError(f"{path}: nested too deeply") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold one JSON object")
        try:
            return cls(values, name)
        except RecursionError:
            raise UserError(f"{path}: nested too deeply") from None

    def as_type(self, key: str, value: object, kind: type[T]) -> T:
        """Convert the value of `key` to the type `kind`, or raise a UserError that names the file and the key."""
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise UserError(f"{self.name}: {key}={value!r}: {error.errors()[0]['msg']}") from error

    def section(self, key: str) -> dict[str, Any]:
        """Return a top-level section as a dict, which is empty if the file does not have it."""
        return self.as_type(key, self.values.get(key, {}), dict)

    def is_enabled(self, section: str) -> bool | None:
        """Return a section's `enabled` flag, or None if the file does not set it."""
        value = self.section(section).get("enabled")
        if value is None:
            return None
        return self.as_type(f"{section}.enabled", value, bool)

    def warn_of_conflict(self, in_json: str, in_recipe: str) -> None:
        """Warn that a value in this file overrides one in the recipe."""
        log.warning(f"{in_json} in {self.name} wins over the recipe's {in_recipe}")


def _find_json(name: str) -> Path:
    """Return the path of the user's JSON file, or of the shipped one with this name.

    Raise a UserError if neither exists.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path

    shipped = {}
    for folder in _SHIPPED_FOLDERS:
        for file in sorted(folder.glob("*.json")):
            shipped[file.stem] = file
    stem = name.removesuffix(".json")
    if stem not in shipped:
        raise UserError(f"DeepSpeed config not found: {name}. Shipped names: {', '.join(shipped)}")
    return shipped[stem]


def _without_duplicates(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict, or raise a UserError if a key is given twice."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise UserError(f"{path}: {key} is given twice")
    return dict(pairs)


def _entries(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar in nested JSON with its full key, such as `optimizer.params.betas[0]`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _entries(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _entries(item, f"{key}[{position}]")
    else:
        yield key, value


def _is_invalid_number(key: str, value: Any) -> bool:
    """Return whether a value is NaN or infinite, as a number or as a string such as "nan".

    Positive infinity is valid for the keys in `_MAY_BE_INFINITE`, and any string is valid for a key that holds text.
    Python reads NaN and Infinity in JSON, and pydantic reads them in strings too.
    """
    if isinstance(value, str) and _HOLDS_TEXT.fullmatch(key):
        return False
    try:
        number = float(value)
    except (TypeError, ValueError):
        return False
    except OverflowError:  # an integer of hundreds of digits
        return True
    if number == math.inf:
        return key not in _MAY_BE_INFINITE
    return not math.isfinite(number)


def _normalised(value: Any) -> Any:
    """Return the JSON without "auto" and null entries, and with "16" and 16.0 converted to 16, and "true" to True."""
    if isinstance(value, dict):
        return {key: _normalised(item) for key, item in value.items() if item not in ("auto", None)}
    if isinstance(value, list):
        return [_normalised(item) for item in value]
    if isinstance(value, str) and _BOOLEAN_OR_NUMBER.fullmatch(value.strip().lower()):
        value = json.loads(value.lower())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
