"""Writes and reads the index file.

The file holds, in this order: each utterance as JSON, the `COLUMNS`, the dropped rows, a JSON footer, and the footer's
size.
"""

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
    UnusedChannelLabels,
    is_channel_ambiguous,
    refuse_unclear_channels,
    resolve_channel_column,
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

_CHUNK_ROWS = 128  # rows are processed in chunks, to lower Python's overhead for each row
_ALIGNMENT = 8
_SIZE_BYTES = 8
_LARGEST_SEEK = 2**40  # a damaged file's last bytes may be any number


class Footer(TypedDict):
    """The end of the index file: where its parts are, and what it was built from."""

    columns: dict[str, int]  # the byte offset of each column
    boundaries: list[int]  # the row at which each manifest starts, and then the number of rows
    fingerprint: str  # without paths: a corpus that has moved is the same corpus
    contents_fingerprint: str  # the same for the same utterances in any order
    stamp: str  # a hash of the sizes and times of the manifests' files
    folders: list[tuple[list[str], int | None]]  # for each manifest, some relative paths and `Folders.choice`
    measurements: Sequence[tuple[int, Any, int]]  # each a `Measurement`, whose clip is read back as a list
    has_secrets: bool  # a URL holds a password or a query
    roles: list[dict[str, str]]  # for each manifest, its `Notes.columns`
    dropped: tuple[int, int]  # where the JSON array of dropped rows starts, and its size
    dropped_counts: dict[str, int]  # by reason
    ignored_spans: str  # the error message if `columns.start=null` ignores needed times, or ""


def write_index(file: BinaryIO, manifests: list[Manifest], stamp: str, options: ReadOptions) -> None:
    """Read and check all the manifests, and write their index to `file`."""
    with ExitStack() as cleanup:
        # The columns go to temporary files first, so that memory does not grow with the corpus.
        columns = {name: cleanup.enter_context(tempfile.TemporaryFile(dir=cache_folder())) for name in COLUMNS}
        writer = _Writer(file, columns, stamp, options)
        # The bar shows only on a terminal, and only if reading takes a while.
        with terminal.bar(desc="indexing", unit=" utterances", delay=2) as progress:
            for manifest in manifests:
                writer.add(manifest, progress)
        writer.finish()


def read_footer(file: BinaryIO) -> Footer:
    """Read the footer at the end of an index file. A damaged file raises `OSError` or `ValueError`."""
    file.seek(-_SIZE_BYTES, os.SEEK_END)
    size = int.from_bytes(file.read(_SIZE_BYTES), "little") % _LARGEST_SEEK
    file.seek(-_SIZE_BYTES - size, os.SEEK_END)
    return json.loads(file.read(size))


def read_cell(file: IO[bytes], column: str, offset: int, row: int) -> int:
    """Read one row's number from the index file's column that starts at byte `offset`."""
    cell = array(COLUMNS[column])
    cell.frombytes(os.pread(file.fileno(), cell.itemsize, offset + int(row) * cell.itemsize))
    return cell[0]


def read_dropped(file: BinaryIO, place: tuple[int, int]) -> list[DroppedRow]:
    """Read the dropped rows from an index file. `place` is their byte offset and size."""
    offset, size = place
    return [DroppedRow(*row) for row in json.loads(os.pread(file.fileno(), size, offset))]


def decode_utterance(data: bytes) -> Utterance:
    """Parse one JSON record of the index file into an `Utterance`."""
    key, clip, *rest = json.loads(data)
    return Utterance(key, Clip(*clip), *rest)


class _Writer:
    """Writes an index file. Call `add` for each manifest, and then `finish`."""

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
        """Append a manifest's utterances to the index, and update the fingerprints.

        Raise a UserError if its columns, channels or repeated clips show that it would be misread.
        """
        folders = manifest.folders()
        sample: list[str] = []
        rows = self._footer["boundaries"][-1]
        notes, listed = self._read(manifest)
        channels = ChannelSurvey(folders)
        channel_labels = UnusedChannelLabels(folders, notes, self._options)
        repeated = RepeatedClips(self._options)
        channels_hash = hashlib.sha256()
        share_of_nested_channels = 0  # taken out of the sum of hashes again if all the audio proves to be mono
        for lines, utterances in _in_chunks(listed):
            if folders.choice is None:
                relative = sample_of_relative([utterance.clip.path for utterance in utterances])
                if relative:
                    sample = relative
                    folders.choose(sample)
            utterances = self._normalized(utterances, folders)
            frames = self._frames(utterances, folders)
            self._write(lines, utterances, frames)
            if not manifest.source.fingerprints_nested_channels_of_mono and _has_only_nested_channels(notes):
                share_of_nested_channels += sum(map(_share_of_channel, utterances, frames))

            # Starts and channels are hashed only where they change what is read, so stored fingerprints stay valid.
            if notes.fingerprints_starts:
                starts = [utterance.clip.start for utterance in utterances]
                self._fingerprint.update(array("d", starts) if any(starts) else b"")
            for row, (line, utterance) in enumerate(zip(lines, utterances, strict=True), rows):
                if utterance.clip.channel is not None and manifest.source.fingerprints_channels:
                    channels.add(line, utterance.clip)
                    channels_hash.update(f"{row} {utterance.clip.channel},".encode())
            repeated.add(rows, utterances)
            self._shared.add(manifest, folders.chosen, utterances)
            channel_labels.add(rows, utterances)
            rows += len(lines)
            progress.update(len(lines))

        _require_named_columns_in_all_rows(manifest.listing, notes, self._options)
        refuse_unclear_channels(manifest.listing, notes, channels)
        channels.require_counted_from_zero(manifest.listing)
        channel_labels.refuse_mixing(manifest.listing, self._read_back)
        repeated.refuse_several_texts(manifest.listing, notes, self._options, self._read_back)
        if not self._footer["ignored_spans"]:
            ignored = repeated.describe_ignored_spans(manifest.listing, notes, self._options, self._read_back)
            self._footer["ignored_spans"] = ignored
        if channels.found_multichannel_file:
            self._fingerprint.update(channels_hash.digest())
        else:
            self._sum_of_hashes -= share_of_nested_channels
        self._dropped += notes.dropped
        self._footer["roles"].append(notes.columns)
        self._footer["boundaries"].append(rows)
        self._footer["folders"].append((sample, folders.choice))

    def finish(self) -> None:
        """Finish the index file: write the columns, the dropped rows and the footer.

        First raise a UserError if two manifests of a folder list mostly the same clips.
        """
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
        """Start reading a manifest. Return its `Notes` and an iterator of (line, utterance) pairs.

        The notes, which list the columns and the dropped rows, fill as the iterator runs. A manifest whose channel
        column is ambiguous is read twice.
        """
        notes = Notes()
        rows = iter(manifest.read(notes))
        first = list(islice(rows, _CHUNK_ROWS))
        utterances = [utterance for _, utterance in first]
        if not is_channel_ambiguous(notes, utterances, self._options):
            return notes, chain(first, rows)
        folders = manifest.folders()
        folders.choose(sample_of_relative([utterance.clip.path for utterance in utterances]))
        manifest = resolve_channel_column(manifest, notes, chain(first, rows), folders)
        notes = Notes(verdicts={name: False for name, values in notes.channel_values.items() if values.are_names})
        return notes, manifest.read(notes)

    def _normalized(self, utterances: Sequence[Utterance], folders: Folders) -> Sequence[Utterance]:
        """Return the utterances with their spans in seconds, and without stated lengths if `remeasure` is set."""
        if any(utterance.counts_samples for utterance in utterances):
            utterances = [self._in_seconds(utterance, folders) for utterance in utterances]
        if self._options.remeasure:
            utterances = [structs.replace(utterance, frames=None) for utterance in utterances]
        return utterances

    def _in_seconds(self, utterance: Utterance, folders: Folders) -> Utterance:
        """Return the utterance with its span converted from samples to seconds, if it counts samples."""
        if not utterance.counts_samples:
            return utterance
        clip = utterance.clip
        try:
            rate = self._describe(Clip(folders.locate(clip.path))).rate
        except BadUtterance:  # measuring fails too, so the index is rebuilt once the file is readable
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
        """Read one row's number from a column that is still being written."""
        return read_cell(self._columns[column], column, 0, row)

    def _frames(self, utterances: Sequence[Utterance], folders: Folders) -> list[int]:
        """Return each utterance's length in 10 ms frames, measuring the audio where the manifest states none."""
        manifest = len(self._footer["folders"])
        lengths = []
        for utterance in utterances:
            frames = utterance.frames
            if frames is None:
                frames = self._measurer.measure(manifest, utterance.clip, folders)
            lengths.append(frames)
        return lengths

    def _write(self, lines: Sequence[int], utterances: Sequence[Utterance], frames: list[int]) -> None:
        """Append a chunk of utterances, with their line numbers and lengths, to the index and to both fingerprints."""
        records = _encoded(utterances)
        ends = list(accumulate(map(len, records), initial=self._file.tell()))[1:]
        content = b"".join(records)
        self._file.write(content)
        if b"://" in content and any(map(_has_secret, utterances)):
            self._footer["has_secrets"] = True

        self._add_to_fingerprint(utterances, frames)
        self._sum_of_hashes += sum(map(hash_contents, utterances, frames))
        text_lengths = [utterance.text_length for utterance in utterances]
        for name, values in zip(COLUMNS, (ends, lines, frames, text_lengths), strict=True):
            self._columns[name].write(array(COLUMNS[name], values))

    def _add_to_fingerprint(self, utterances: Sequence[Utterance], frames: list[int]) -> None:
        """Add the keys, texts, lengths and chats to the fingerprint that depends on their order.

        Runs store this fingerprint, so it must never change for the same manifest.
        """
        described = [
            f"{utterance.key}\0{utterance.text}\0{length}\0{utterance.chat and without_paths(utterance.chat)}"
            for utterance, length in zip(utterances, frames, strict=True)
        ]
        self._fingerprint.update("".join(described).encode(errors="surrogatepass"))


def _require_named_columns_in_all_rows(listing: Path, notes: Notes, options: ReadOptions) -> None:
    """Raise a UserError if only some rows have the audio or text key that `dataset_conf.columns` names.

    The other rows would silently use a key with a usual name.
    """
    for role in ("source", "target"):
        named = options.columns.get(role)
        used = [name for name, its_role in notes.columns.items() if its_role == role]
        others = [name for name in used if named and plain_name(name) != plain_name(named)]
        if 0 < len(others) < len(used):
            raise UserError(
                f"{listing}: some rows lack {named} (dataset_conf.columns.{role}), and have only {others[0]}. "
                "Give every row that key."
            )


def hash_contents(utterance: Utterance, frames: int) -> int:
    """Return a hash of all that training uses of an utterance, apart from its audio's path.

    Runs store the sum of these hashes, so it must never change.
    """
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
    """Return whether channels are read, and only from nested keys such as `audio.channel`."""
    names = [name for name, role in notes.columns.items() if role == "channel"]
    return bool(names) and all(map(is_nested, names))


def _share_of_channel(utterance: Utterance, frames: int) -> int:
    """Return the utterance's hash minus the hash that it would have without a channel."""
    mixed = structs.replace(utterance, clip=structs.replace(utterance.clip, channel=None))
    return hash_contents(utterance, frames) - hash_contents(mixed, frames)


def _in_chunks(rows: Iterator[tuple[int, Utterance]]) -> Iterator[tuple[Sequence[int], Sequence[Utterance]]]:
    """Yield (line, utterance) pairs in chunks, each as a tuple of line numbers and a tuple of utterances."""
    rows = iter(rows)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        lines, utterances = zip(*chunk, strict=True)
        yield lines, utterances


def _encoded(utterances: Sequence[Utterance]) -> list[bytes]:
    """Encode each utterance as a JSON record."""
    try:
        return list(map(msgspec.json.encode, utterances))
    except UnicodeEncodeError:  # only Python's slower encoder accepts half a surrogate pair
        return [json.dumps(utterance, default=structs.astuple).encode() for utterance in utterances]


def _has_secret(utterance: Utterance) -> bool:
    """Return whether the utterance's path, chat or fields hold a secret, such as a URL's password or query."""
    return any(map(has_secret, [utterance.clip.path, utterance.chat, *utterance.fields.values()]))
