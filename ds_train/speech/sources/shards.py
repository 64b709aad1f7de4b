"""The files that a glob or a folder stands for, in an order that is the same on every machine."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from ds_train import unpacking
from ds_train.errors import UserError

# Archives come first, since they often have lists or indexes beside them.
_KINDS_OF_SHARD = ((".tar", ".tgz"), (".parquet",), (".arrow",), (".jsonl",), (".tsv",), (".csv",), (".json",))
_SPLITS = frozenset("train training dev val valid validation test eval validated invalidated other".split())


def is_glob(path: Path) -> bool:
    return any(character in str(path) for character in "*?[")


def matching(pattern: Path) -> list[Path]:
    paths = _in_natural_order(map(Path, glob.iglob(str(pattern), recursive=True)))  # noqa: PTH207  (it may be absolute)
    if not paths:
        raise UserError(f"manifest not found: nothing matches {pattern}")
    return paths


def in_folder(folder: Path) -> list[Path]:
    """An audio folder's metadata, or else its shards. They may lie deeper, if it has none of its own."""
    for pattern in ("*", "**/*"):
        files = visible_files(folder, pattern)
        for suffixes in _KINDS_OF_SHARD:
            shards = [file for file in files if unpacking.plain_suffix(file) in suffixes]
            if shards:
                shards = [file for file in shards if file.name.lower().startswith("metadata.")] or shards
                _require_one_split(folder, shards)
                return shards
    raise UserError(f"{folder} is a folder without wav.scp, metadata.csv or shards. Give a manifest.")


def visible_files(folder: Path, pattern: str) -> list[Path]:
    files = (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return _in_natural_order(file for file in files if file.is_file())


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Shard 2 comes before shard 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def _require_one_split(folder: Path, shards: list[Path]) -> None:
    """Training on a download's test set would go unnoticed."""
    by_split: dict[frozenset[str], Path] = {}
    for shard in shards:
        name = shard.relative_to(folder)
        by_split.setdefault(_SPLITS.intersection(re.findall("[a-z]+", str(name).lower())), name)
    if len(by_split) > 1:
        examples = ", ".join(map(str, by_split.values()))
        raise UserError(f"{folder} holds several splits: {examples}. Give one file, or a glob such as 'train-*'.")
