"""The corpus formats. Each is a module here with one `Source`, listed in `SOURCES`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ds_train.speech.audio.clips import exists, has_audio_suffix
from ds_train.speech.corpus import shards
from ds_train.speech.corpus.base_folder import Folders, sample_of_relative
from ds_train.speech.corpus.formats.chats import ChatSource
from ds_train.speech.corpus.formats.headerless import FleursSource, LjSpeechSource
from ds_train.speech.corpus.formats.json_lines import JsonSource, JsonTableSource, NemoSource
from ds_train.speech.corpus.formats.kaldi import KaldiSource
from ds_train.speech.corpus.formats.lhotse import LhotseSource
from ds_train.speech.corpus.formats.other_files import refuse_non_manifest
from ds_train.speech.corpus.formats.parquet import ParquetSource
from ds_train.speech.corpus.formats.recordings import RecordingsSource
from ds_train.speech.corpus.formats.sidecars import SidecarSource, count_recordings_with_text
from ds_train.speech.corpus.formats.speechbrain import SpeechBrainSource
from ds_train.speech.corpus.formats.stm import StmSource
from ds_train.speech.corpus.formats.tables import TableSource
from ds_train.speech.corpus.formats.tars import TarSource
from ds_train.speech.corpus.formats.transcript_files import AishellSource, LibriSpeechSource
from ds_train.speech.corpus.source import USUAL_OPTIONS, Manifest, ReadOptions, Source
from ds_train.utils.errors import UserError
from ds_train.utils.log import warn_once
from ds_train.utils.text import read_lines, refuse_stream

# The first source that recognises a path reads it, so a narrower format goes before a wider one.
SOURCES: tuple[Source, ...] = (
    KaldiSource(),
    RecordingsSource(),
    LjSpeechSource(),
    FleursSource(),
    LibriSpeechSource(),
    AishellSource(),
    StmSource(),
    SidecarSource(),
    TarSource(),
    ParquetSource(),
    SpeechBrainSource(),
    ChatSource(),
    LhotseSource(),
    NemoSource(),
    JsonTableSource(),
    JsonSource(),
    TableSource(),
)

_LINES_THAT_CHOOSE_THE_FOLDER = 256


def find_manifests(path: Path, options: ReadOptions = USUAL_OPTIONS) -> list[Manifest]:
    """Return the manifests of a data path, each with the reader of its format.

    The path may be a manifest, a glob, a folder of shards, or a text file that lists manifests.
    """
    sources = [source.with_options(options) for source in SOURCES]
    manifests = []
    for each in find_paths(path):
        manifests += _manifests_at(each, sources) or _manifests_listed_in(each, sources)
    return manifests


def find_paths(path: Path) -> list[Path]:
    """Return a list of the path itself if it exists, or else of its glob matches. Raise a UserError if none."""
    path = path.expanduser()
    if exists(str(path)):
        refuse_stream(path)
        return [path]
    if shards.is_glob(path):
        return shards.matching(path)
    raise UserError(f"manifest not found: {path}")


def _manifests_at(path: Path, sources: Sequence[Source]) -> list[Manifest]:
    """Return the path as a manifest, or the manifests in it if it is a folder of shards.

    The list is empty for a file in no known format.
    """
    refuse_stream(path)
    refuse_non_manifest(path)
    for source in sources:
        if source.recognises(path):
            return [Manifest(path, source)]
    if has_audio_suffix(path.name) and path.is_file():
        raise UserError(
            f"{path} is audio, with no text file beside it. Give a manifest, which lists audio files with their text."
        )
    if path.is_dir():
        listings = shards.in_folder(path)
        _warn_of_hidden_texts(path, listings[0])
        found = [manifest for shard in listings for manifest in _manifests_or_json(shard, sources)]
        return [replace(manifest, merged_from=path) for manifest in found] if len(found) > 1 else found
    return []


def _warn_of_hidden_texts(folder: Path, listing: Path) -> None:
    """Warn if a folder is read from a manifest in it, though its recordings also have text files beside them."""
    if not listing.name.startswith("metadata.") and count_recordings_with_text(folder):
        warn_once(
            f"{folder} is read from {listing}, and not from the text files beside its recordings. To use those, move "
            "that file out of the folder."
        )


def _manifests_or_json(path: Path, sources: Sequence[Source]) -> list[Manifest]:
    """Return the manifests at a path, and treat a file in no known format as FunASR's JSON lines.

    That reader then reports what is wrong with it. The file is never read as a list of manifests: lists do not nest.
    """
    return _manifests_at(path, sources) or [Manifest(path, JsonSource())]


def _manifests_listed_in(path: Path, sources: Sequence[Source]) -> list[Manifest]:
    """Read a text file with a path on each line, and return the manifests at those paths."""
    folders = Folders(path, [Path(), path.parent])
    folders.choose(sample_of_relative(line for _, line in islice(read_lines(path), _LINES_THAT_CHOOSE_THE_FOLDER)))
    manifests = []
    for number, line in read_lines(path):
        listed = folders.locate(line)
        if not exists(listed):
            raise UserError(
                f"{path}, line {number}: manifest not found: {line[:200]}\n"
                "  A file that holds neither JSON nor a table with a known header is read as a list of manifests."
            )
        manifests += _manifests_or_json(Path(listed), sources)
    return manifests
