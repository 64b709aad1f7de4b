"""Reads a Kaldi data folder: wav.scp, text, and optionally segments, utt2spk and reco2file_and_channel."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ds_train.speech.corpus.rows.channels import HOW_TO_MIX, parse_channel
from ds_train.speech.corpus.rows.utterances import error_at, utterance_from
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.errors import UserError
from ds_train.utils.text import read_lines

_RECORDINGS = "wav.scp"
_TEXTS = "text"
_SEGMENTS = "segments"
_SPEAKERS = "utt2spk"
_CHANNELS = "reco2file_and_channel"
_TO_THE_END = ("-1", "-1.0")  # as a segment's end


class _Entry(NamedTuple):
    """The value of one key in a Kaldi file, with its line number."""

    line: int
    value: str


class KaldiSource(Source):
    """Reads a Kaldi data folder. The path is the folder, or its wav.scp."""

    version = 3

    def recognises(self, path: Path) -> bool:
        """Return whether the path is a wav.scp, or a folder that holds one."""
        return path.name.removesuffix(".gz") == _RECORDINGS or _file(path, _RECORDINGS).exists()

    def listing(self, path: Path) -> Path:
        """Return the file with a line for each utterance: segments if it exists, and otherwise wav.scp."""
        segments = _file(_folder(path), _SEGMENTS)
        if segments.exists():
            return segments
        return _file(_folder(path), _RECORDINGS)

    def files(self, path: Path) -> list[Path]:
        """Return the paths of the Kaldi files that `read` may read, whether or not they exist."""
        names = [_RECORDINGS, _TEXTS, _SEGMENTS, _SPEAKERS]
        if not self.options.ignores("channel"):
            names.append(_CHANNELS)
        return [_file(_folder(path), name) for name in names]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Join the folder's files by key, and yield each utterance with its line number in the listing."""
        folder = _folder(path)
        recordings = _read_table(_file(folder, _RECORDINGS))
        _refuse_commands(recordings, _file(folder, _RECORDINGS))

        listing = self.listing(path)
        has_segments = listing.name.startswith(_SEGMENTS)
        utterances = _read_table(listing) if has_segments else recordings
        texts = dict.fromkeys(utterances, _Entry(0, ""))
        if self.options.needs_text:
            texts = _read_texts(folder)
        speakers = _read_speakers(_file(folder, _SPEAKERS))
        reads_channels = not self.options.ignores("channel")
        channels = _read_channels(_file(folder, _CHANNELS)) if reads_channels else {}
        used_recordings = set()
        for key, (line, value) in utterances.items():
            where = f"{listing}, line {line}"
            if key not in texts:
                raise UserError(f"{where}: {key} has no line in {folder / _TEXTS}")
            row = {"key": key, "target": texts[key].value}
            if key in speakers:
                row["speaker"] = speakers[key]
            recording, span, own_channel = _parse_segment(value, where) if has_segments else (key, {}, None)
            if recording not in recordings:
                raise UserError(f"{where}: recording {recording} has no line in wav.scp")
            used_recordings.add(recording)
            utterance = utterance_from(
                row | span | {"source": recordings[recording].value}, listing, line, self.options
            )

            channel = channels.get(recording)
            if own_channel is not None and reads_channels:
                channel = _channel_in(own_channel, listing, line)
            if channel is not None:
                utterance = structs.replace(utterance, clip=structs.replace(utterance.clip, channel=channel))
            yield line, utterance

        self._drop_unused(texts, utterances, _file(folder, _TEXTS), f"the text has no line in {listing.name}")
        self._drop_unused(recordings, used_recordings, _file(folder, _RECORDINGS), "the recording has no segment")

    def _drop_unused(self, table: dict[str, _Entry], used: Container[str], file: Path, reason: str) -> None:
        """Record each line of a Kaldi file whose key is not in `used` as a dropped row. The table is not changed."""
        for key, entry in table.items():
            if key not in used:
                self.notes.drop(key, file, entry.line, reason)


def _folder(path: Path) -> Path:
    """Return the path if it is a folder, and otherwise its parent."""
    if path.is_dir():
        return path
    return path.parent


def _file(folder: Path, name: str) -> Path:
    """Return the path of a file in the folder, or of its `.gz` version if only that exists."""
    gzipped = folder / f"{name}.gz"
    if gzipped.exists() and not (folder / name).exists():
        return gzipped
    return folder / name


def _read_texts(folder: Path) -> dict[str, _Entry]:
    """Read the folder's `text` file by utterance key. Raise a UserError if it is missing."""
    if not _file(folder, _TEXTS).is_file():
        raise UserError(f"{folder} is a folder without {_TEXTS}. Give a manifest, or a Kaldi data folder.")
    return _read_table(_file(folder, _TEXTS))


def _read_speakers(path: Path) -> dict[str, str]:
    """Read utt2spk, if it exists, as each utterance's speaker. Training does not need it, so it is not checked."""
    if not path.is_file():
        return {}
    lines = (line.split() for _, line in read_lines(path))
    return {key: " ".join(name) for key, *name in lines}


def _read_channels(path: Path) -> dict[str, int | None]:
    """Read reco2file_and_channel, if it exists, as each recording's channel."""
    if not path.is_file():
        return {}
    channels = {}
    for recording, (line, value) in _read_table(path).items():
        if len(value.split()) < 2:
            raise error_at(path, line, "expected: recording file channel")
        channels[recording] = _channel_in(value.split()[-1], path, line)
    return channels


def _channel_in(value: str, path: Path, line: int) -> int | None:
    """Parse a channel as `parse_channel` does, but raise a UserError that names the line if it is invalid."""
    try:
        return parse_channel(value)
    except ValueError as error:
        raise error_at(path, line, f"{error}. {HOW_TO_MIX}") from None


def _read_table(path: Path) -> dict[str, _Entry]:
    """Read a Kaldi file into a dict from each key to its line number and value. A repeated key is a UserError."""
    table: dict[str, _Entry] = {}
    for number, line in read_lines(path):
        key, *value = line.split(maxsplit=1)
        if key in table:
            raise UserError(f"{path}, line {number}: {key} is also on line {table[key].line}")
        table[key] = _Entry(number, "".join(value))
    return table


def _refuse_commands(recordings: dict[str, _Entry], path: Path) -> None:
    """Raise a UserError if an entry of wav.scp is a piped shell command."""
    for key, entry in recordings.items():
        if entry.value.endswith("|"):
            raise UserError(
                f"{path}, line {entry.line}: {key} is a piped command, and commands are never run.\n"
                "  Convert the audio to files first."
            )


def _parse_segment(value: str, where: str) -> tuple[str, dict[str, str], str | None]:
    """Parse a line of Kaldi's `segments` into the recording's id, a dict of times, and the channel or None."""
    fields = value.split()
    if len(fields) not in (3, 4):
        raise UserError(f"{where}: expected: utterance recording start end [channel]")
    recording, start, end, *channel = fields
    span = {"start": start} if end in _TO_THE_END else {"start": start, "end": end}
    return recording, span, next(iter(channel), None)
