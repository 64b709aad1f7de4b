"""A Kaldi data folder: wav.scp, text, and optionally segments and utt2spk. `clips` reads an entry of an archive."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ds_train.errors import UserError
from ds_train.speech.sources.base import Source, Utterance
from ds_train.speech.sources.rows import utterance_from
from ds_train.text import read_lines

_RECORDINGS = "wav.scp"
_TEXTS = "text"
_SEGMENTS = "segments"
_SPEAKERS = "utt2spk"
_TO_THE_END = ("-1", "-1.0")  # as a segment's end


class _Entry(NamedTuple):
    line: int
    value: str


class KaldiSource(Source):
    """Given as the folder, or as its wav.scp."""

    version = 2

    def recognises(self, path: Path) -> bool:
        return path.name.removesuffix(".gz") == _RECORDINGS or _file(path, _RECORDINGS).exists()

    def listing(self, path: Path) -> Path:
        segments = _file(_folder(path), _SEGMENTS)
        if segments.exists():
            return segments
        return _file(_folder(path), _RECORDINGS)

    def files(self, path: Path) -> list[Path]:
        return [_file(_folder(path), name) for name in (_RECORDINGS, _TEXTS, _SEGMENTS, _SPEAKERS)]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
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
        for key, (line, value) in utterances.items():
            where = f"{listing}, line {line}"
            if key not in texts:
                raise UserError(f"{where}: {key} has no line in {folder / _TEXTS}")
            row = {"key": key, "target": texts[key].value}
            if key in speakers:
                row["speaker"] = speakers[key]
            if has_segments:
                row |= _parse_segment(value, recordings, where)
            else:
                row["source"] = value
            yield line, utterance_from(row, listing, line)


def _folder(path: Path) -> Path:
    if path.is_dir():
        return path
    return path.parent


def _file(folder: Path, name: str) -> Path:
    gzipped = folder / f"{name}.gz"
    if gzipped.exists() and not (folder / name).exists():
        return gzipped
    return folder / name


def _read_texts(folder: Path) -> dict[str, _Entry]:
    if not _file(folder, _TEXTS).is_file():
        raise UserError(f"{folder} is a folder without {_TEXTS}. Give a manifest, or a Kaldi data folder.")
    return _read_table(_file(folder, _TEXTS))


def _read_speakers(path: Path) -> dict[str, str]:
    """Training does not need them, so no line is a mistake."""
    if not path.is_file():
        return {}
    lines = (line.split() for _, line in read_lines(path))
    return {key: " ".join(name) for key, *name in lines}


def _read_table(path: Path) -> dict[str, _Entry]:
    """Each line is a key, white space, and a value that may be empty."""
    table: dict[str, _Entry] = {}
    for number, line in read_lines(path):
        key, *value = line.split(maxsplit=1)
        if key in table:
            raise UserError(f"{path}, line {number}: {key} is also on line {table[key].line}")
        table[key] = _Entry(number, "".join(value))
    return table


def _refuse_commands(recordings: dict[str, _Entry], path: Path) -> None:
    for key, entry in recordings.items():
        if entry.value.endswith("|"):
            raise UserError(
                f"{path}, line {entry.line}: {key} is a piped command, and commands are never run.\n"
                "  Convert the audio to files first."
            )


def _parse_segment(value: str, recordings: dict[str, _Entry], where: str) -> dict[str, str]:
    fields = value.split()
    if len(fields) != 3:
        raise UserError(f"{where}: expected: utterance recording start end")
    recording, start, end = fields
    if recording not in recordings:
        raise UserError(f"{where}: recording {recording} has no line in wav.scp")
    row = {"source": recordings[recording].value, "start": start}
    if end not in _TO_THE_END:
        row["end"] = end
    return row
