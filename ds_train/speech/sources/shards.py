"""The files that a glob or a folder stands for, in an order that is the same on every machine."""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
# A number that tells editions of a corpus apart: a version, a copy or a size.
_EDITION = (
    r"(?:(?<!de|wa|cs|ts|no|mo)(?<!con)(?<![ct])v|(?<=set|est)v|(?<![a-z])ver[-_. ]?"
    r"|(?:version|(?<![a-z])rev|revision|release|copy|backup|draft)[-_. ]?)\d+(?:\.\d\d?(?!\d))*"
    r"| \(\d+\)"
    r"|\d+(?:\.\d+)?(?:h|k|%|[-_ ]?(?:hrs?|hours?|mins?|minutes|pct|percent|k?hz|[mg]b))(?![a-z0-9])"
)
# The words by which folders of audio are copies or splits, and not parts such as speakers.
_EDITION_OF_A_FOLDER = re.compile(
    rf"{_EDITION}|(?<![a-z])(?:old|new|orig|original|backup|bak|copy|raw|cleaned|fixed|final|draft|tmp|rejected"
    r"|h[eo]ld[-_]?out|(?:train|test|dev|val|valid|eval)(?:set|data|split))(?![a-z])"
)
_ONE_OF_SEVERAL = re.compile(r"(.*?)(?<!\d)(\d{1,6})[-_]?of[-_]?(\d{1,6})(?!\d)")
_MISSING_LISTED = 10
# What tells shards apart: a UUID, a hash, or a number that is not an edition.
_SHARD_MARK = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![a-z0-9])(?:[0-9a-f]{6,}|(?=[a-f]*\d)[0-9a-f]{4,5})(?![a-z0-9])"
    rf"|(?P<edition>{_EDITION})|\d+"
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
            if pattern == "**/metadata.*":
                _require_alike(folder, shards, "sets of files", _edition_of_metadata)
            elif not _are_counted_in_letters(shards):
                _require_alike(folder, shards, "sets of files", _name_without_numbers)
            _refuse_stale_shards(folder, shards)
            _refuse_unpacked_copies(folder, shards)
            return shards
    raise UserError(f"{folder} is a folder without wav.scp, metadata.csv or shards. Give a manifest.")


def describe_missing(shards: Iterable[Path]) -> Iterator[str]:
    """Yield a line for each series such as `train-00000-of-00003` that is not complete."""
    for start, members in _series(shards).items():
        for total in sorted({total for _, total, _ in members}):
            present = {number for number, its_total, _ in members if its_total == total}
            if len(present) >= total:
                continue
            line = f"{start}*: {total - len(present):,} of {total:,} shards not found"
            if 0 in present or total in present:  # otherwise they may be counted from 0 or from 1
                first = 0 if 0 in present else 1
                missing = [str(number) for number in range(first, first + total) if number not in present]
                line += f" (number {', '.join(missing[:_MISSING_LISTED])}{', ...' * (len(missing) > _MISSING_LISTED)})"
            yield f"{line}, so only a part of the corpus is used"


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
    marked = _SHARD_MARK.sub(lambda mark: mark["edition"] or "#", str(name).lower().removesuffix(".gz"))
    return re.sub(r"#(?:(?:[-_.]|of)*#)+", "#", marked)


def _edition_of_metadata(name: Path) -> tuple[str, frozenset[str]]:
    return _name_without_numbers(Path(name.name)), frozenset(_EDITION_OF_A_FOLDER.findall(str(name.parent).lower()))


def _are_counted_in_letters(shards: list[Path]) -> bool:
    """Tell whether the names differ only in an ending as `split` writes it (aa, ab), or in a hexadecimal one."""
    stems = [re.sub(r"\.\w+(?:\.gz)?$", "", str(shard).lower()) for shard in shards]
    for width in (2, 3):
        if len({stem[:-width] for stem in stems}) > 1:
            continue
        endings = {stem[-width:] for stem in stems}
        joined = "".join(endings)
        if joined.isalpha() and {"a" * width, "b".rjust(width, "a")} <= endings:
            return True
        if re.fullmatch("[0-9a-f]+", joined) and not joined.isalpha() and not joined.isdigit():
            return True
    return False


def _series(shards: Iterable[Path]) -> dict[str, list[tuple[int, int, Path]]]:
    """Group the files named `N-of-TOTAL` by the path before that, each with its two numbers."""
    series = defaultdict(list)
    for shard in shards:
        if match := _ONE_OF_SEVERAL.match(shard.name):
            series[f"{shard.parent}/{match[1]}"].append((int(match[2]), int(match[3]), shard))
    return series


def _refuse_stale_shards(folder: Path, shards: list[Path]) -> None:
    """Refuse what an earlier export has left: a shard of another total, or one number with two hashes."""
    for members in _series(shards).values():
        _, first_total, first = members[0]
        seen: dict[tuple[int, str], Path] = {}
        for number, total, shard in members:
            other = seen.setdefault((number, re.sub(r"-[0-9a-f]{16}\b", "", shard.name)), shard)
            if total != first_total or other != shard:
                names = ", ".join(str(each.relative_to(folder)) for each in (first if other == shard else other, shard))
                raise UserError(f"{folder} holds several exports: {names}. Delete the stale files, or give a glob.")


def _refuse_unpacked_copies(folder: Path, shards: list[Path]) -> None:
    names = set(shards)
    for shard in shards:
        if shard.suffix == ".gz" and shard.with_suffix("") in names:
            raise UserError(f"{folder} holds {shard.stem} both packed and unpacked. Give a glob such as '*.gz'.")


def _split_of(name: Path) -> frozenset[str]:
    words = _SPLITS.intersection(re.findall("[a-z]+", str(name).lower()))
    return words - {"other"} or words  # Common Voice has a split of that name, and LibriSpeech has train-other
