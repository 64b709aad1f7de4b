"""Recognises files that users give by mistake in place of a manifest, and says what to do with each."""

from pathlib import Path

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.utils.errors import UserError

_WORKBOOK = "a workbook. Save the sheet as CSV (UTF-8), and give that."
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers")
_ZIP = b"PK\x03\x04"
_BY_FIRST_BYTES = {
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    _ZIP: "a zip archive. Unpack it with: unzip FILE",
    b"BZh91AY": "compressed, and cannot be read in place. Unpack it with: bunzip2 FILE",
    b"\xfd7zXZ": "compressed, and cannot be read in place. Unpack it with: unxz FILE",
    b"\x28\xb5\x2f\xfd": "compressed, and cannot be read in place. Unpack it with: unzstd FILE",
    b"\xff\xff\xff\xff": "an Arrow file. Write the data set with `to_parquet`, and give that.",
    b"ARROW1": "an Arrow file. Write the data set with `to_parquet`, and give that.",
}
_HEAD_BYTES = 4096


def refuse_non_manifest(path: Path) -> None:
    """Raise a UserError with advice if the file cannot be a manifest, such as a workbook or a zip."""
    if not path.is_file() or has_audio_suffix(path.name):
        return
    if path.suffix.lower() == ".ark":
        raise UserError(f"{path} is a Kaldi archive. Give the folder with its wav.scp and its text.")
    try:
        with path.open("rb") as file:
            start = file.read(_HEAD_BYTES)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error

    is_named_workbook = path.suffix.lower() in _WORKBOOK_SUFFIXES
    looks_like_one = any(name in start for name in (b"xl/", b"docProps/", b"[Content_Types]", b"spreadsheet"))
    if start.startswith(_ZIP) and (is_named_workbook or looks_like_one):
        raise UserError(f"{path} is {_WORKBOOK}")
    for first_bytes, description in _BY_FIRST_BYTES.items():
        if start.startswith(first_bytes):
            raise UserError(f"{path} is {description}")
