"""The files that a glob or a folder stands for, in an order that is the same on every machine."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ds_train import unpacking
from ds_train.errors import UserError

_ARCHIVES = (".tar", ".tgz", ".parquet", ".arrow")
_TEXTS = (".jsonl", ".tsv", ".csv")
# Archives come first, since they often have lists beside them. A `.json` is seldom a manifest.
_SEARCHES = (
    ("metadata.*", _TEXTS),
    ("*", _ARCHIVES),
    ("*", _TEXTS),
    ("**/metadata.*", _TEXTS),
    ("**/*", _ARCHIVES),
    ("**/*", _TEXTS),
    ("*", (".json",)),
)
_SPLITS = frozenset("train training dev val valid validation test eval validated invalidated other".split())
# What tells shards apart: a UUID, a hash, or a number that is not a version such as v2.
_SHARD_MARK = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![a-z0-9])(?:[0-9a-f]{6,}|(?=[a-f]*\d)[0-9a-f]{4,5})(?![a-z0-9])"
    r"|(?<!\d)(?<!^v)(?<![^a-z]v)\d+"
)


def is_glob(path: Path) -> bool:
    return any(character in str(path) for character in "*?[")


def matching(pattern: Path) -> list[Path]:
    paths = _in_natural_order(map(Path, glob.iglob(str(pattern), recursive=True)))  # noqa: PTH207  (it may be absolute)
    if not paths:
        raise UserError(f"manifest not found: nothing matches {pattern}")
    return paths


def in_folder(folder: Path) -> list[Path]:
    """An audio folder's metadata, or else its shards. They may lie deeper, if it has none of its own."""
    for pattern, suffixes in _SEARCHES:
        shards = [file for file in visible_files(folder, pattern) if unpacking.plain_suffix(file) in suffixes]
        if shards:
            _require_alike(folder, shards, "splits", _split_of)
            _require_alike(folder, shards, "kinds of file", unpacking.plain_suffix)
            _require_alike(folder, shards, "sets of files", _name_without_numbers)
            _refuse_unpacked_copies(folder, shards)
            return shards
    raise UserError(f"{folder} is a folder without wav.scp, metadata.csv or shards. Give a manifest.")


def visible_files(folder: Path, pattern: str) -> list[Path]:
    files = (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return _in_natural_order(file for file in files if file.is_file())


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Shard 2 comes before shard 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def _require_alike(folder: Path, shards: list[Path], what: str, trait: Callable[[Path], object]) -> None:
    """Training on a download's test set, or on a stray file, would go unnoticed."""
    names: dict[object, Path] = {}
    for shard in shards:
        name = shard.relative_to(folder)
        names.setdefault(trait(name), name)
    if len(names) > 1:
        examples = ", ".join(map(str, names.values()))
        raise UserError(f"{folder} holds several {what}: {examples}. Give one file, or a glob such as 'train-*'.")


def _name_without_numbers(name: Path) -> str:
    """`train-00001-of-00004-9f3c2a1b.parquet` becomes `train-#.parquet`."""
    marked = _SHARD_MARK.sub("#", str(name).lower().removesuffix(".gz"))
    return re.sub(r"#(?:(?:[-_.]|of)*#)+", "#", marked)


def _refuse_unpacked_copies(folder: Path, shards: list[Path]) -> None:
    names = set(shards)
    for shard in shards:
        if shard.suffix == ".gz" and shard.with_suffix("") in names:
            raise UserError(f"{folder} holds {shard.stem} both packed and unpacked. Give a glob such as '*.gz'.")


def _split_of(name: Path) -> frozenset[str]:
    words = _SPLITS.intersection(re.findall("[a-z]+", str(name).lower()))
    return words - {"other"} or words  # Common Voice has a split of that name, and LibriSpeech has train-other
