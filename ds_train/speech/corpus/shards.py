"""Lists the manifests or shards of a glob or a folder, in the same order on every machine.

A folder's files are merged only if their names show that they are shards of one set.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.utils import unpacking
from ds_train.utils.errors import UserError
from ds_train.utils.text import head

JOURNAL = ".hypotheses.jsonl"  # marks a folder that `ds-train prepare` wrote

_OUR_FOLDERS = (JOURNAL, "train.log")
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
_SPLIT = re.compile(r"(?:train|dev|val|valid|validation|test|eval)(?:$|[-_\d])", re.IGNORECASE)  # as a folder's name
_FILE_NAME = re.compile(r"\w\.\w+")  # the end of one
# A number that tells editions of a corpus apart: a version, a copy, a fold, a run or a size.
_EDITION = (
    r"(?:(?<!de|wa|cs|ts|no|mo)(?<!con)(?<![ct])v|(?<=set|est)v|(?<![a-z])v(?:er)?[-_. ]?"
    r"|(?:version|revision|release|edition|snapshot|copy|backup|draft|fold|seed|epoch|iteration|attempt|experiment"
    r"|(?<![a-z])(?:rev|run|round|pass|iter|try|trial|exp|update|old|new|final|fixed|annotator))[-_.= ]?)"
    r"\d+(?:\.\d\d?(?!\d))*"
    r"| \(\d+\)|\d+[-_]?fold"
    r"|\d+(?:\.\d+)?(?:h|k|%|[-_ ]?(?:hrs?|hours?|mins?|minutes|pct|percent|k?hz|[mg]b))(?![a-z0-9])"
)
# These words mark folders of audio as copies or splits of a corpus, and not as parts of it such as speakers.
_EDITION_OF_A_FOLDER = re.compile(
    rf"{_EDITION}|(?<![a-z])(?:old|new|orig|original|backup|bak|copy|raw|cleaned|fixed|final|draft|tmp|rejected"
    r"|h[eo]ld[-_]?out|(?:train|test|dev|val|valid|eval)(?:set|data|split))(?![a-z])"
)
_ONE_OF_SEVERAL = re.compile(r"(.*?)(?<!\d)(\d{1,6})[-_]?of[-_]?(\d{1,6})(?!\d)")
_MAX_LISTED = 10
# The parts of a name that tell shards apart: a UUID, a hash, or a number that is not an edition.
_SHARD_MARK = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![a-z0-9])(?:[0-9a-f]{6,}|(?=[a-f]*\d)[0-9a-f]{4,5})(?![a-z0-9])"
    rf"|(?P<edition>{_EDITION})|\d+"
)
_HASH = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z0-9])(?=\d*[a-f])[0-9a-f]{8,}(?![a-z0-9])")
_COUNTER = re.compile(r"(?:part|shard|chunk)[-_.]?\d+|\d+[-_]?of[-_]?\d+")
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", "(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = (
    rf"(?:{_YEAR}[-_.]\d\d?[-_.]{_DAY}|{_YEAR}-\d\d?-\d|(?:{_YEAR}|[12]\d){_MONTH}{_DAY}"
    rf"|\d\d?[-_.]\d\d?[-_.]{_YEAR}|{_DAY}{_DAY}{_YEAR}|{_DAY}-{_DAY}-\d\d)"
)
# Dates and versions in file names. A shard number may look like one by chance, so a pattern counts only if all the
# names match it. `date=...` is a partition of one set, and is not matched.
_DATES_AND_VERSIONS = [
    re.compile(rf"(?<![\d=]){stamp}(?!\d)")
    for stamp in (
        rf"{_DATE}(?:[-_ t]\d\d[-_:.h]\d\d(?:[-_:.m]\d\d)?|[-_ t]?(?!00)[0-2]\d(?:[0-5]\d){{1,2}})",
        _DATE,
        rf"{_YEAR}(?:[-_./]?{_MONTH}|[-_]?[qw]\d\d?)",
        _YEAR,
        r"1\d{9}(?:\d{3})?",  # Unix time
        r"(?<=[-_ ])\d\d?(?:\.\d\d?)+",  # a version without a word, as in corpus-1.1
    )
]


def is_glob(path: Path) -> bool:
    """Return whether the path contains `*`, `?` or `[`, even if a file of that exact name exists."""
    return any(character in str(path) for character in "*?[")


def matching(pattern: Path) -> list[Path]:
    """Return the corpus files or folders that match a glob, in natural order.

    Raise a UserError if none does, or if an `N-of-TOTAL` series lacks a file.
    """
    paths = _in_natural_order(map(Path, glob.iglob(str(pattern), recursive=True)))  # noqa: PTH207  (it may be absolute)
    if not paths:
        raise UserError(f"manifest not found: nothing matches {pattern}")
    _refuse_missing_shards(paths, pattern.name)
    return paths


def in_folder(folder: Path) -> list[Path]:
    """Return the paths of a corpus folder's metadata files, or else of its manifests or archives.

    Subfolders are searched if it has none of its own. Raise a UserError if there are none, or if they are not one
    complete set, as with a mix of splits or versions.
    """
    for pattern, suffixes in _SEARCHES:
        shards = [file for file in visible_files(folder, pattern) if unpacking.plain_suffix(file) in suffixes]
        if shards:
            _require_alike(folder, shards, "splits", _split_of)
            _require_alike(folder, shards, "kinds of file", unpacking.plain_suffix)
            if pattern == "**/metadata.*":
                _require_alike(folder, shards, "sets of files", _edition_of_metadata)
            else:
                trait = _editions_in if _are_counted_in_letters(shards) else _name_without_numbers
                _require_alike(folder, shards, "sets of files", trait)
            _refuse_dated_files(folder, shards)
            _refuse_stale_shards(folder, shards)
            _refuse_unpacked_copies(folder, shards)
            _refuse_missing_shards(shards)
            return shards
    if any(has_audio_suffix(file.name) for file in visible_files(folder, "**/*")):
        raise UserError(
            f"{folder} is a folder of audio without text. Put a .srt, .vtt or .txt file beside each recording, give a "
            "manifest, or let a model transcribe it with `ds-train prepare`."
        )
    raise UserError(f"{folder} is a folder without wav.scp, metadata.csv or shards. Give a manifest.")


def has_manifest(folder: Path) -> bool:
    """Return whether a folder has an archive or a file that lists audio, at any depth. That then describes the corpus.

    What other programs write beside a recording, such as `talk.info.json`, does not count. Nor does the output of
    `ds-train prepare` or of a run, which may lie among the recordings that it was made from.
    """
    for pattern in ("*", "**/*"):
        files = visible_files(folder, pattern)
        recordings = {file.with_suffix("") for file in files if has_audio_suffix(file.name)}
        for file in files:
            suffix = unpacking.plain_suffix(file)
            if suffix in _ARCHIVES:
                return True
            if suffix not in (*_TEXTS, ".json") or any((file.parent / mark).exists() for mark in _OUR_FOLDERS):
                continue
            if not recordings.isdisjoint([file.with_suffix(""), file.with_suffix("").with_suffix("")]):
                continue
            if file.name.startswith("metadata.") or any(map(has_audio_suffix, _FILE_NAME.findall(head(file)))):
                return True
    return False


def require_one_split(folder: Path, files: list[Path]) -> None:
    """Raise a UserError if these files lie in subfolders of several splits, such as `train` and `test`."""
    by_split: dict[frozenset[str], Path] = {}
    for subfolder in dict.fromkeys(file.parent.relative_to(folder) for file in files):
        named = [
            Path(*subfolder.parts[: depth + 1]) for depth, part in enumerate(subfolder.parts) if _SPLIT.match(part)
        ]
        by_split.setdefault(_split_of(named[0]) if named else frozenset(), named[0] if named else subfolder)
    if len(by_split) > 1:
        examples = ", ".join(map(str, by_split.values()))
        raise UserError(f"{folder} holds several splits: {examples}. Give one of them, or '{folder}/*' for all.")


def describe_missing(shards: Iterable[Path]) -> Iterator[str]:
    """Yield a message for each series of corpus files, such as `train-00000-of-00003`, that is not complete."""
    for start, members in _series(shards).items():
        for total in sorted({total for _, total, _ in members}):
            present = {number for number, its_total, _ in members if its_total == total}
            if len(present) >= total:
                continue
            line = f"{start}*: {total - len(present):,} of {total:,} shards not found"
            if 0 in present or total in present:  # otherwise they may be counted from 0 or from 1
                first = 0 if 0 in present else 1
                missing = [str(number) for number in range(first, first + total) if number not in present]
                line += f" (number {', '.join(missing[:_MAX_LISTED])}{', ...' * (len(missing) > _MAX_LISTED)})"
            yield line


def how_to_choose(folder: Path, shards: list[Path]) -> str:
    """Return advice for an error about a folder of corpus files: give one of them, or a glob that merges them all."""
    name = shards[0].relative_to(folder)
    suffix = "".join(name.suffixes[-2:]) if name.suffix == ".gz" else name.suffix
    pattern = f"*{suffix}" if len(name.parts) == 1 else f"**/*{suffix}"
    if all(shard.name.startswith("metadata.") for shard in shards):
        pattern = pattern.replace(f"*{suffix}", f"metadata*{suffix}")
    return f"Give one file, or a glob in quotes. '{folder / pattern}' merges them all."


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files under the folder that match the glob and are not hidden, in natural order."""
    files = (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return _in_natural_order(file for file in files if file.is_file())


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths with their numbers compared by value, so that shard 2 comes before shard 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def _require_alike(folder: Path, shards: list[Path], what: str, trait: Callable[[Path], object]) -> None:
    """Raise a UserError unless `trait` gives the same value for the name of every corpus file.

    `what` names the difference in the message. Without this check, a test set or a stray file would be trained on
    unnoticed.
    """
    names: dict[object, Path] = {}
    for shard in shards:
        name = shard.relative_to(folder)
        names.setdefault(trait(name), name)
    if len(names) > 1:
        examples = ", ".join(map(str, islice(names.values(), _MAX_LISTED)))
        advice = "Give one file, or a glob such as 'train-*'."
        if what not in ("splits", "kinds of file"):
            advice = how_to_choose(folder, shards)
        raise UserError(f"{folder} holds several {what}: {examples}. {advice}")


def _refuse_dated_files(folder: Path, shards: list[Path]) -> None:
    """Raise a UserError if only a date or a version tells corpus files apart, since one may replace another."""
    names = {name: _HASH.sub("#", str(name).lower()) for name in (shard.relative_to(folder) for shard in shards)}
    counters = {tuple(_COUNTER.findall(text)) for text in names.values()}
    if len(counters) == len(names):
        return
    for stamp in _DATES_AND_VERSIONS:
        found = {name: tuple(stamp.findall(_COUNTER.sub("#", text))) for name, text in names.items()}
        if all(found.values()):
            _require_alike(folder, shards, "dates or versions", found.get)


def _refuse_missing_shards(shards: list[Path], pattern: str = "*") -> None:
    """Raise a UserError if an `N-of-TOTAL` series of corpus files lacks one that the pattern would match.

    That happens after an interrupted download.
    """
    for members in _series(shards).values():
        _, total, example = members[0]
        present = {number for number, _, _ in members}
        if len(present) >= total:
            continue
        absent = (number for number in range(1, total) if number not in present)
        lacks_inner = any(fnmatchcase(_renumbered(example.name, number), pattern) for number in absent)
        # A series counts from 0 or from 1.
        lacks_outer = present.isdisjoint((0, total)) and all(
            fnmatchcase(_renumbered(example.name, number), pattern) for number in (0, total)
        )
        if lacks_inner or lacks_outer:
            raise UserError(
                f"{next(describe_missing(shard for _, _, shard in members))}.\n"
                "  Fetch the rest. To use only those that are there, list them in a text file, and give that."
            )


def _renumbered(name: str, number: int) -> str:
    """Return a name such as `train-00001-of-00004` with its shard number replaced."""
    match = _ONE_OF_SEVERAL.match(name)
    assert match is not None
    return name[: match.start(2)] + str(number).zfill(len(match[2])) + name[match.end(2) :]


def _editions_in(name: Path) -> tuple[str, ...]:
    """Return the parts of a name that mark an edition of a corpus, such as `v2`, `fold1` or `100h`."""
    return tuple(filter(None, _SHARD_MARK.findall(str(name).lower())))


def _name_without_numbers(name: Path) -> str:
    """Return a corpus file's name with its shard numbers and hashes replaced by `#`.

    Marks of an edition, such as `v2`, are kept. For example, `train-00001-of-00004-9f3c2a1b.parquet` becomes
    `train-#.parquet`.
    """
    marked = _SHARD_MARK.sub(lambda mark: mark["edition"] or "#", str(name).lower().removesuffix(".gz"))
    return re.sub(r"#(?:(?:[-_.]|of)*#)+", "#", marked)


def _edition_of_metadata(name: Path) -> tuple[str, frozenset[str]]:
    """Return a metadata file's name without numbers, and the edition marks (such as `v2`) in its folder's path.

    Metadata files are merged only if both are the same for all of them.
    """
    return _name_without_numbers(Path(name.name)), frozenset(_EDITION_OF_A_FOLDER.findall(str(name.parent).lower()))


def _are_counted_in_letters(shards: list[Path]) -> bool:
    """Return whether file names differ only in a suffix such as Unix `split` writes (aa, ab), or a hexadecimal one."""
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
    """Group the files named `N-of-TOTAL` by the path before that. Each member is (N, TOTAL, path)."""
    series = defaultdict(list)
    for shard in shards:
        if match := _ONE_OF_SEVERAL.match(shard.name):
            series[f"{shard.parent}/{match[1]}"].append((int(match[2]), int(match[3]), shard))
    return series


def _refuse_stale_shards(folder: Path, shards: list[Path]) -> None:
    """Raise a UserError if corpus files of an earlier export remain.

    The sign is an `N-of-TOTAL` series with two totals, or with one number under two hashes.
    """
    for members in _series(shards).values():
        _, first_total, first = members[0]
        seen: dict[tuple[int, str], Path] = {}
        for number, total, shard in members:
            other = seen.setdefault((number, re.sub(r"-[0-9a-f]{16}\b", "", shard.name)), shard)
            if total != first_total or other != shard:
                names = ", ".join(str(each.relative_to(folder)) for each in (first if other == shard else other, shard))
                raise UserError(f"{folder} holds several exports: {names}. Delete the stale files, or give a glob.")


def _refuse_unpacked_copies(folder: Path, shards: list[Path]) -> None:
    """Raise a UserError if a folder holds a corpus file both gzipped and unpacked."""
    names = set(shards)
    for shard in shards:
        if shard.suffix == ".gz" and shard.with_suffix("") in names:
            raise UserError(f"{folder} holds {shard.stem} both packed and unpacked. Give a glob such as '*.gz'.")


def _split_of(name: Path) -> frozenset[str]:
    """Return the split names in a path, such as "train" or "test". "other" counts only if it is the only one."""
    words = _SPLITS.intersection(re.findall("[a-z]+", str(name).lower()))
    return words - {"other"} or words  # Common Voice has a split of that name, and LibriSpeech has train-other
