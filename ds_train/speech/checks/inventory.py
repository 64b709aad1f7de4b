"""Tells the user which files and columns of a corpus are used, and which are not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.notes import plain_name
from ds_train.speech.corpus.shards import visible_files
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import UserError, closest

_FILES_AT_START_UP = 10
_FILES_IN_A_CHECK = 200


def describe_files(datasets: Iterable[SpeechDataset]) -> str:
    """Return one line that lists the files that these datasets were read from, for the overview at start-up.

    A dataset without manifests is listed by its name.
    """
    described = []
    for dataset in datasets:
        if dataset.manifests is None:
            described.append(dataset.name)
        else:
            described.append(_format_files(dataset.manifests.files(), _FILES_AT_START_UP))
    return "; ".join(described)


def describe_use(index: ManifestIndex) -> Iterator[str]:
    """Yield lines for `ds-train check` on the files and columns used and not used, and on the rows dropped."""
    used = index.files()
    yield f"files used: {_format_files(used, _FILES_IN_A_CHECK)}"
    if unused := unused_files(index, used):
        yield f"files not used: {_format_files(unused, _FILES_IN_A_CHECK)}"
    yield from index.missing_shards()

    roles = dict.fromkeys(pair for columns in index.columns for pair in columns.items())
    if roles:
        named = [name if name == role else f"{name} (as {role})" for name, role in roles if role]
        yield f"columns used: {', '.join(named)}"
        yield f"columns not used: {', '.join(name for name, role in roles if not role) or 'none'}"
    for reason, count in index.dropped_counts.items():
        yield f"rows dropped: {count:,} ({reason})"


def require_named_columns(datasets: Iterable[SpeechDataset], named: Mapping[str, str | None]) -> None:
    """Raise a UserError if `dataset_conf.columns` names a column that no set of the run has.

    Otherwise another column would silently be used in its place.
    """
    require_named_columns_in([dataset.manifests for dataset in datasets if dataset.manifests], named)


def require_named_columns_in(indexes: Iterable[ManifestIndex], named: Mapping[str, str | None]) -> None:
    """Raise a UserError if one of the named columns is in none of these corpora."""
    present = list(dict.fromkeys(name for index in indexes for columns in index.columns for name in columns))
    for role, name in named.items():
        if name is None or not present or plain_name(str(name)) in map(plain_name, present):
            continue
        match = closest(str(name), present, cutoff=0.7)
        advice = f"Did you mean {match}?" if match else f"The columns are: {', '.join(present)}"
        raise UserError(f"dataset_conf.columns.{role} is {name}, and no set has a column of that name. {advice}")


def unused_files(index: ManifestIndex, used: Sequence[Path]) -> list[Path]:
    """Return the files in the corpus's folders that were not read, apart from audio and Kaldi archives."""
    folders = dict.fromkeys(path for path in [index.path.expanduser(), *index.manifest_paths] if path.is_dir())
    files = dict.fromkeys(file for folder in folders for file in visible_files(folder, "**/*"))
    were_read = set(used)
    return [
        file for file in files if file not in were_read and not has_audio_suffix(file.name) and file.suffix != ".ark"
    ]


def _format_files(files: Sequence[Path], most: int) -> str:
    """Format at most `most` of the files as a comma-separated list. A folder that holds them all is named once."""
    shown = files[:most]
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    if len(files) > 1 and len({file.parent for file in files}) == 1:
        return f"{', '.join(file.name for file in shown)}{more} in {files[0].parent}"
    return ", ".join(map(str, shown)) + more
