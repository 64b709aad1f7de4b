"""A Kaldi data folder (wav.scp, text and optional segments) as manifest rows."""

from collections.abc import Iterator
from pathlib import Path

from ds_train.errors import UserError
from ds_train.text import read_lines

FILES = ("wav.scp", "text", "segments")


def listing(folder: Path) -> Path:
    """The file that has one line per utterance."""
    return folder / ("segments" if (folder / "segments").exists() else "wav.scp")


def read_rows(folder: Path) -> Iterator[tuple[int, dict[str, str | None]]]:
    for name in FILES[:2]:
        if not (folder / name).is_file():
            raise UserError(f"{folder} is a folder without {name}. Give a manifest, or a Kaldi data folder.")
    recordings, targets = _table(folder / "wav.scp"), _table(folder / "text")
    for key, (number, source) in recordings.items():
        if source.endswith("|"):
            raise UserError(
                f"{folder / 'wav.scp'}, line {number}: {key} is a piped command, and commands are never run.\n"
                "  Convert the audio to files first."
            )
    path = listing(folder)
    for key, (number, value) in (recordings if path.name == "wav.scp" else _table(path)).items():
        where = f"{path}, line {number}"
        if key not in targets:
            raise UserError(f"{where}: {key} has no line in {folder / 'text'}")
        audio = {"source": value} if path.name == "wav.scp" else _segment(value, recordings, where)
        yield number, {"key": key, "target": targets[key][1], **audio}


def _segment(value: str, recordings: dict[str, tuple[int, str]], where: str) -> dict[str, str | None]:
    fields = value.split()
    if len(fields) != 3:
        raise UserError(f"{where}: expected: utterance recording start end")
    recording, start, end = fields
    if recording not in recordings:
        raise UserError(f"{where}: recording {recording} has no line in wav.scp")
    return {"source": recordings[recording][1], "start": start, "end": None if end in ("-1", "-1.0") else end}


def _table(path: Path) -> dict[str, tuple[int, str]]:
    table: dict[str, tuple[int, str]] = {}
    for number, line in read_lines(path):
        key, *rest = line.split(maxsplit=1)
        if key in table:
            raise UserError(f"{path}, line {number}: {key} is also on line {table[key][0]}")
        table[key] = (number, "".join(rest))
    return table
