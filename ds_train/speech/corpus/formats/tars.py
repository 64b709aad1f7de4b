"""Reads the tar shards of WeNet and WebDataset. The audio is read in place, and nothing is unpacked."""

import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from msgspec import structs

from ds_train.speech.audio.clips import Clip, has_audio_suffix
from ds_train.speech.corpus.notes import plain_name
from ds_train.speech.corpus.rows.channels import channel_columns
from ds_train.speech.corpus.rows.clip_columns import with_nested_columns
from ds_train.speech.corpus.rows.columns import Columns, audio_column_names
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils import unpacking
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.text import MAX_LINE_CHARACTERS, decode, head

_MAGIC_AT = 257
_HEAD_BYTES = 512
# The members of one key are read as a row, with these columns beside the keys of the JSON.
_AUDIO = "*.audio"
_TEXT = "*.txt"


class _Member(NamedTuple):
    """A file inside a tar, with the byte offset and the size of its contents."""

    name: str
    offset: int
    size: int


class TarSource(Source):
    """Reads tar shards. Each audio file has its text in a `.txt` or a `.json` of the same key in the same shard."""

    version = 2
    fingerprints_nested_channels_of_mono = False

    def recognises(self, path: Path) -> bool:
        """Return whether a file is a tar, by its contents or its suffix. Raise a UserError for a gzipped one."""
        if path.is_dir():
            return False
        head(path)  # raises a UserError if the file cannot be read
        with unpacking.open_unpacked(path) as file:
            is_tar = file.read(_HEAD_BYTES).startswith(b"ustar", _MAGIC_AT)
        if is_tar and unpacking.is_gzipped(path):
            raise UserError(f"{path} is a compressed tar, which cannot be read in place. Unpack it with: gunzip FILE")
        return is_tar or path.suffix.lower() == ".tar"

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield an utterance for each audio member, with line number 0. Record texts without audio as dropped."""
        archive = str(path.resolve())
        with path.open("rb") as file:
            members = _list_members(path, file)
            companions = _MembersByKey(members)
            texts = {member.name for member in members if member.name.lower().endswith((".txt", ".json"))}
            find_columns = lru_cache(self._find_columns)
            for audio in members:
                if not has_audio_suffix(audio.name):
                    continue
                key, others = companions.of(audio)
                texts.difference_update(member.name for member in others)
                try:
                    values = {_AUDIO: audio.name} | self._values(file, key, others)
                    columns = find_columns(tuple(values))
                    row = columns.row(list(values.values())) | {"key": key}
                    utterance = columns.utterance(row, Path(f"{path}, member {audio.name}"), 0, is_cut=True)
                except (ValueError, RecursionError) as error:
                    raise UserError(f"{path}, member {audio.name}: {error}") from None
                clip = Clip(archive, channel=utterance.clip.channel, offset=audio.offset, size=audio.size)
                yield 0, structs.replace(utterance, clip=clip)
        for name in sorted(texts):
            self.notes.drop(name, path, 0, "the text has no audio file of its key")

    def _values(self, file: BinaryIO, key: str, companions: list[_Member]) -> dict[str, Any]:
        """Return the keys of an utterance's `.json` and the text of its `.txt` as one dict of columns.

        The `.txt` is skipped if the JSON has the text key that `dataset_conf.columns` names. If no text is needed, only
        the channel keys are returned.
        """
        values = with_nested_columns(
            _read_json(file, _member_with_suffix(companions, ".json")), audio_column_names(self.options)
        )
        if not self.options.needs_text:
            return {name: values[name] for name in channel_columns(list(values))}
        text = _member_with_suffix(companions, ".txt")
        if text is None and not values:
            raise ValueError(f"the shard has no {key}.txt or {key}.json with its text")
        named = self.options.columns.get("target")
        is_named = named is not None and plain_name(named) in map(plain_name, values)
        if text is not None and not is_named:
            values[_TEXT] = " ".join(_read_text(file, text).strip().splitlines())
        return values

    def _find_columns(self, names: tuple[str, ...]) -> Columns:
        """Return the `Columns` for these names, with the audio member as the source and any `.txt` as the target."""
        named = {**self.options.columns, "source": _AUDIO}
        if _TEXT in names:
            named["target"] = _TEXT
        return Columns(names, replace(self.options, columns=named), self.notes)


class _MembersByKey:
    """Groups the members of a tar by key.

    WeNet's key ends at the last dot of a name, and WebDataset's at the first dot after the folder.
    """

    def __init__(self, members: list[_Member]) -> None:
        self._by_last_dot = defaultdict(list)
        self._by_first_dot = defaultdict(list)
        for member in members:
            self._by_last_dot[_to_last_dot(member.name)].append(member)
            self._by_first_dot[_to_first_dot(member.name)].append(member)

    def of(self, audio: _Member) -> tuple[str, list[_Member]]:
        """Return the utterance key of an audio file in a tar, and all the tar's files with that key."""
        key = _to_last_dot(audio.name)
        members = self._by_last_dot[key]
        shorter_key = _to_first_dot(audio.name)
        if len(members) == 1:
            others = self._by_first_dot[shorter_key]
            if sum(has_audio_suffix(member.name) for member in others) == 1:
                return shorter_key, others
        return key, members


def _to_last_dot(name: str) -> str:
    """Return the name up to its last dot, which is WeNet's key."""
    return name.rpartition(".")[0]


def _to_first_dot(name: str) -> str:
    """Return the name up to the first dot after its folder, which is WebDataset's key."""
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + file_name.partition(".")[0]


def _list_members(path: Path, file: BinaryIO) -> list[_Member]:
    """Return the name, byte offset and size of each file in a tar, apart from macOS's `._` files.

    Raise a UserError if the tar is damaged or compressed, or if a name repeats.
    """
    members: dict[str, _Member] = {}
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for entry in archive:
                name = entry.name.removeprefix("./")
                if entry.isdir() or name.rpartition("/")[2].startswith("._"):  # macOS adds `._` files
                    continue
                if name in members:
                    raise UserError(f"{path}: two members are named {name}")
                members[name] = _Member(name, *_byte_range_of(entry, members, path))
            # tarfile treats a damaged header as the end of the archive.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short, or a header in it is damaged")
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        raise UserError(f"{path} is not a whole, uncompressed tar file: {one_line(error)}") from error
    return list(members.values())


def _byte_range_of(entry: tarfile.TarInfo, earlier: dict[str, _Member], path: Path) -> tuple[int, int]:
    """Return the byte offset and the size of a file in a tar, following a hard link.

    Raise a UserError for a symbolic link or another special file.
    """
    original = earlier.get(entry.linkname.removeprefix("./"))
    if entry.islnk() and original:
        return original.offset, original.size
    if entry.isreg() and not entry.issparse():
        return entry.offset_data, entry.size
    raise UserError(f"{path}, member {entry.name}: not a plain file. Write the shard with `tar --dereference`.")


def _member_with_suffix(members: list[_Member], suffix: str) -> _Member | None:
    """Return the one member with this suffix, or None. Raise `ValueError` if there are several."""
    found = [member for member in members if member.name.lower().endswith(suffix)]
    if len(found) > 1:
        raise ValueError(f"both {found[0].name} and {found[1].name} could hold its text")
    return next(iter(found), None)


def _read_json(file: BinaryIO, member: _Member | None) -> dict[str, Any]:
    """Read a file in a tar as a JSON object, or return {} for None. Raise `ValueError` if it is not an object."""
    if member is None:
        return {}
    try:
        values = json.loads(_read_text(file, member), parse_float=str)
    except json.JSONDecodeError as error:
        raise ValueError(f"{member.name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{member.name} does not hold an object")
    return values


def _read_text(file: BinaryIO, member: _Member) -> str:
    """Read a file in a tar as text. Raise `ValueError` if it is too large, or is not Unicode."""
    if member.size > MAX_LINE_CHARACTERS:
        raise ValueError(f"{member.name} is larger than the limit of {MAX_LINE_CHARACTERS:,} bytes")
    file.seek(member.offset)
    content = file.read(member.size)
    try:
        return decode(content)
    except UnicodeDecodeError:
        raise ValueError(f"the encoding of {member.name} is not UTF-8") from None
