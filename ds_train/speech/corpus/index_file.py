"""The index's file: each utterance as JSON, then `COLUMNS`, the dropped rows, a JSON footer, and its size."""

import hashlib
import json
import os
import shutil
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any, BinaryIO, TypedDict

import msgspec
from msgspec import structs
from tqdm import tqdm

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import count_frames, describe
from ds_train.speech.corpus.base_folder import Folders, sample_of_relative
from ds_train.speech.corpus.channel_survey import (
    ChannelSurvey,
    UnreadChannels,
    is_channel_in_doubt,
    refuse_unclear_channels,
    with_channel_settled,
)
from ds_train.speech.corpus.formats.chats import without_paths
from ds_train.speech.corpus.measuring import Measurer
from ds_train.speech.corpus.notes import DroppedRow, Notes, plain_name
from ds_train.speech.corpus.repeated_clips import RepeatedClips, SharedClips
from ds_train.speech.corpus.rows.times import is_nested
from ds_train.speech.corpus.rows.utterances import LABEL_FIELDS
from ds_train.speech.corpus.source import Manifest, ReadOptions, Utterance
from ds_train.utils import terminal
from ds_train.utils.errors import UserError
from ds_train.utils.redaction import has_secret
from ds_train.utils.user_cache import cache_folder

VERSION = 8

# For each row: where its record ends, its line in the manifest, and its lengths. The values are `array`'s type codes.
COLUMNS = {"ends": "q", "lines": "i", "source_len": "i", "target_len": "i"}

_CHUNK_ROWS = 128  # work that is done for many rows at once costs less Python for each
_ALIGNMENT = 8
_SIZE_BYTES = 8
_LARGEST_SEEK = 2**40  # a damaged file's last bytes may be any number


class Footer(TypedDict):
    """How to read the file, and what it was built from."""

    columns: dict[str, int]  # where each starts in the file
    boundaries: list[int]  # the row at which each manifest starts, and then the number of rows
    fingerprint: str  # without paths: a corpus that has moved is the same corpus
    contents_fingerprint: str  # the same for the same utterances in any order
    stamp: str  # of the manifests' files
    folders: list[tuple[list[str], int | None]]  # for each manifest, some relative paths and `Folders.choice`
    measurements: Sequence[tuple[int, Any, int]]  # each a `Measurement`, whose clip is read back as a list
    has_secrets: bool  # a URL holds a password or a query
    roles: list[dict[str, str]]  # for each manifest, its `Notes.columns`
    dropped: tuple[int, int]  # where the JSON array of dropped rows starts, and its size
    dropped_counts: dict[str, int]  # by reason
    ignored_spans: str  # the error, unless a user's class cuts the audio, for times that `columns.start=null` ignores


def write_index(file: BinaryIO, manifests: list[Manifest], stamp: str, options: ReadOptions) -> None:
    with ExitStack() as cleanup:
        # The columns wait on disk, so that memory does not grow with the corpus.
        columns = {name: cleanup.enter_context(tempfile.TemporaryFile(dir=cache_folder())) for name in COLUMNS}
        writer = _Writer(file, columns, stamp, options)
        # The bar shows only on a terminal, and only if reading takes a while.
        with terminal.bar(desc="indexing", unit=" utterances", delay=2) as progress:
            for manifest in manifests:
                writer.add(manifest, progress)
        writer.finish()


def read_footer(file: BinaryIO) -> Footer:
    file.seek(-_SIZE_BYTES, os.SEEK_END)
    size = int.from_bytes(file.read(_SIZE_BYTES), "little") % _LARGEST_SEEK
    file.seek(-_SIZE_BYTES - size, os.SEEK_END)
    return json.loads(file.read(size))


def read_cell(file: IO[bytes], column: str, offset: int, row: int) -> int:
    """Read one number of the column that starts at `offset`."""
    cell = array(COLUMNS[column])
    cell.frombytes(os.pread(file.fileno(), cell.itemsize, offset + int(row) * cell.itemsize))
    return cell[0]


def read_dropped(file: BinaryIO, place: tuple[int, int]) -> list[DroppedRow]:
    offset, size = place
    return [DroppedRow(*row) for row in json.loads(os.pread(file.fileno(), size, offset))]


def decode_utterance(data: bytes) -> Utterance:
    key, clip, *rest = json.loads(data)
    return Utterance(key, Clip(*clip), *rest)


class _Writer:
    def __init__(self, file: BinaryIO, columns: Mapping[str, IO[bytes]], stamp: str, options: ReadOptions) -> None:
        self._file = file
        self._columns = columns
        self._options = options
        self._dropped: list[DroppedRow] = []
        self._describe = lru_cache(partial(describe, raw_rate=options.raw_rate))
        self._shared = SharedClips(options)
        self._measurer = Measurer(options.raw_rate)
        self._fingerprint = hashlib.sha256()
        self._sum_of_hashes = 0
        self._footer = Footer(
            columns={},
            boundaries=[0],
            fingerprint="",
            contents_fingerprint="",
            stamp=stamp,
            folders=[],
            measurements=[],
            has_secrets=False,
            roles=[],
            dropped=(0, 0),
            dropped_counts={},
            ignored_spans="",
        )

    def add(self, manifest: Manifest, progress: tqdm) -> None:
        folders = manifest.folders()
        sample: list[str] = []
        rows = self._footer["boundaries"][-1]
        notes, listed = self._read(manifest)
        channels = ChannelSurvey(folders)
        unread_channels = UnreadChannels(folders, notes, self._options)
        repeated = RepeatedClips(self._options)
        channels_hash = hashlib.sha256()
        share_of_nested_channels = 0
        for lines, utterances in _in_chunks(listed):
            if folders.choice is None:
                relative = sample_of_relative([utterance.clip.path for utterance in utterances])
                if relative:
                    sample = relative
                    folders.choose(sample)
            if any(utterance.counts_samples for utterance in utterances):
                utterances = [self._in_seconds(utterance, folders) for utterance in utterances]
            if self._options.remeasure:
                utterances = [structs.replace(utterance, frames=None) for utterance in utterances]
            frames = self._frames(utterances, folders)
            self._write(lines, utterances, frames)
            if not manifest.source.fingerprints_nested_channels_of_mono and _has_only_nested_channels(notes):
                share_of_nested_channels += sum(map(_share_of_channel, utterances, frames))

            # Starts and channels count only where they change what is read, so that stored runs keep their value.
            if notes.fingerprints_starts:
                starts = [utterance.clip.start for utterance in utterances]
                self._fingerprint.update(array("d", starts) if any(starts) else b"")
            for row, (line, utterance) in enumerate(zip(lines, utterances, strict=True), rows):
                if utterance.clip.channel is not None and manifest.source.fingerprints_channels:
                    channels.add(line, utterance.clip)
                    channels_hash.update(f"{row} {utterance.clip.channel},".encode())
            repeated.add(rows, utterances)
            self._shared.add(manifest, folders.chosen, utterances)
            unread_channels.add(rows, utterances)
            rows += len(lines)
            progress.update(len(lines))

        _require_named_columns_in_all_rows(manifest.listing, notes, self._options)
        refuse_unclear_channels(manifest.listing, notes, channels)
        channels.require_counted_from_zero(manifest.listing)
        unread_channels.refuse_mixing(manifest.listing, self._read_back)
        repeated.refuse_several_texts(manifest.listing, notes, self._options, self._read_back)
        if not self._footer["ignored_spans"]:
            ignored = repeated.describe_ignored_spans(manifest.listing, notes, self._options, self._read_back)
            self._footer["ignored_spans"] = ignored
        if channels.channels_matter:
            self._fingerprint.update(channels_hash.digest())
        else:
            self._sum_of_hashes -= share_of_nested_channels
        self._dropped += notes.dropped
        self._footer["roles"].append(notes.columns)
        self._footer["boundaries"].append(rows)
        self._footer["folders"].append((sample, folders.choice))

    def finish(self) -> None:
        self._shared.refuse_editions()
        file = self._file
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for name, column in self._columns.items():
            self._footer["columns"][name] = file.tell()
            column.seek(0)
            shutil.copyfileobj(column, file)
        dropped = json.dumps(self._dropped).encode()
        self._footer["dropped"] = (file.tell(), len(dropped))
        self._footer["dropped_counts"] = dict(Counter(row.reason for row in self._dropped))
        file.write(dropped)
        self._footer["fingerprint"] = self._fingerprint.hexdigest()
        self._footer["contents_fingerprint"] = f"{self._sum_of_hashes:x}"
        self._footer["measurements"] = self._measurer.kept
        footer = json.dumps(self._footer, default=structs.astuple).encode()
        file.write(footer)
        file.write(len(footer).to_bytes(_SIZE_BYTES, "little"))

    def _read(self, manifest: Manifest) -> tuple[Notes, Iterator[tuple[int, Utterance]]]:
        """Start to read a manifest. One whose channel column is in doubt is read twice."""
        notes = Notes()
        rows = iter(manifest.read(notes))
        first = list(islice(rows, _CHUNK_ROWS))
        utterances = [utterance for _, utterance in first]
        if not is_channel_in_doubt(notes, utterances, self._options):
            return notes, chain(first, rows)
        folders = manifest.folders()
        folders.choose(sample_of_relative([utterance.clip.path for utterance in utterances]))
        manifest = with_channel_settled(manifest, notes, chain(first, rows), folders)
        notes = Notes(verdicts={name: False for name, values in notes.channel_values.items() if values.are_names})
        return notes, manifest.read(notes)

    def _in_seconds(self, utterance: Utterance, folders: Folders) -> Utterance:
        """Convert a span that counts samples."""
        if not utterance.counts_samples:
            return utterance
        clip = utterance.clip
        try:
            rate = self._describe(Clip(folders.locate(clip.path))).rate
        except BadUtterance:  # measuring finds it unreadable too, and has the index built again once it is there
            return structs.replace(utterance, frames=None, counts_samples=False)
        clip = structs.replace(clip, start=clip.start / rate, end=clip.end and clip.end / rate)
        frames = count_frames(clip.end - clip.start) if clip.end else None
        return structs.replace(utterance, clip=clip, frames=frames or None, counts_samples=False)

    def _read_back(self, row: int) -> tuple[int, Utterance]:
        """Return the line and the utterance of a row that has been written."""
        for file in (self._file, *self._columns.values()):
            file.flush()
        start = self._read_cell("ends", row - 1) if row else 0
        record = os.pread(self._file.fileno(), self._read_cell("ends", row) - start, start)
        return self._read_cell("lines", row), decode_utterance(record)

    def _read_cell(self, column: str, row: int) -> int:
        return read_cell(self._columns[column], column, 0, row)

    def _frames(self, utterances: Sequence[Utterance], folders: Folders) -> list[int]:
        manifest = len(self._footer["folders"])
        lengths = []
        for utterance in utterances:
            frames = utterance.frames
            if frames is None:
                frames = self._measurer.measure(manifest, utterance.clip, folders)
            lengths.append(frames)
        return lengths

    def _write(self, lines: Sequence[int], utterances: Sequence[Utterance], frames: list[int]) -> None:
        records = _encoded(utterances)
        ends = list(accumulate(map(len, records), initial=self._file.tell()))[1:]
        content = b"".join(records)
        self._file.write(content)
        if b"://" in content and any(map(_has_secret, utterances)):
            self._footer["has_secrets"] = True

        self._add_to_fingerprint(utterances, frames)
        self._sum_of_hashes += sum(map(_hash_contents, utterances, frames))
        text_lengths = [utterance.text_length for utterance in utterances]
        for name, values in zip(COLUMNS, (ends, lines, frames, text_lengths), strict=True):
            self._columns[name].write(array(COLUMNS[name], values))

    def _add_to_fingerprint(self, utterances: Sequence[Utterance], frames: list[int]) -> None:
        """Stored runs hold it, so it must stay the same for the same manifest."""
        described = [
            f"{utterance.key}\0{utterance.text}\0{length}\0{utterance.chat and without_paths(utterance.chat)}"
            for utterance, length in zip(utterances, frames, strict=True)
        ]
        self._fingerprint.update("".join(described).encode(errors="surrogatepass"))


def _require_named_columns_in_all_rows(listing: Path, notes: Notes, options: ReadOptions) -> None:
    """JSON lines may have the named key in some rows only, and the others would silently use a usual one."""
    for role in ("source", "target"):
        named = options.columns.get(role)
        used = [name for name, its_role in notes.columns.items() if its_role == role]
        others = [name for name in used if named and plain_name(name) != plain_name(named)]
        if 0 < len(others) < len(used):
            raise UserError(
                f"{listing}: some rows lack {named} (dataset_conf.columns.{role}), and have only {others[0]}. "
                "Give every row that key."
            )


def _hash_contents(utterance: Utterance, frames: int) -> int:
    """Hash what training takes from an utterance, apart from where its audio lies. Stored runs hold the sum."""
    described = f"{utterance.key}\0{utterance.text}\0{frames}\0{utterance.text_length}"
    clip = utterance.clip
    if clip.start or clip.end is not None or clip.channel is not None:
        described += f"\0{clip.start}\0{clip.end}\0{clip.channel}"
    if fields := utterance.fields:
        for name in LABEL_FIELDS:
            if name in fields:
                described += f"\0{name}={fields[name]}"
    if utterance.chat:
        described += f"\0{without_paths(utterance.chat)}"
    digest = hashlib.blake2s(described.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest, "little")


def _has_only_nested_channels(notes: Notes) -> bool:
    names = [name for name, role in notes.columns.items() if role == "channel"]
    return bool(names) and all(map(is_nested, names))


def _share_of_channel(utterance: Utterance, frames: int) -> int:
    """Return what an utterance's channel adds to the sum of hashes."""
    mixed = structs.replace(utterance, clip=structs.replace(utterance.clip, channel=None))
    return _hash_contents(utterance, frames) - _hash_contents(mixed, frames)


def _in_chunks(rows: Iterator[tuple[int, Utterance]]) -> Iterator[tuple[Sequence[int], Sequence[Utterance]]]:
    rows = iter(rows)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        lines, utterances = zip(*chunk, strict=True)
        yield lines, utterances


def _encoded(utterances: Sequence[Utterance]) -> list[bytes]:
    try:
        return list(map(msgspec.json.encode, utterances))
    except UnicodeEncodeError:  # half a surrogate pair, which only Python's slower writer takes
        return [json.dumps(utterance, default=structs.astuple).encode() for utterance in utterances]


def _has_secret(utterance: Utterance) -> bool:
    return any(map(has_secret, [utterance.clip.path, utterance.chat, *utterance.fields.values()]))
