"""The index's file: each utterance as JSON, then `COLUMNS` one after another, a JSON footer, and the footer's size."""

import hashlib
import json
import os
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, TypedDict

from tqdm import tqdm

from ds_train.redaction import has_secret
from ds_train.speech.audio import BadUtterance, Clip, count_frames, duration
from ds_train.speech.sources.base import Manifest, Utterance

VERSION = 3
UNREADABLE = -1  # the length of a clip that has none in the manifest, and no header to take it from

# For each row: where its JSON ends, its line in the manifest, and its lengths. The values are `array`'s type codes.
COLUMNS = {"ends": "q", "lines": "i", "source_len": "i", "target_len": "i"}

_ALIGNMENT = 8
_SIZE_BYTES = 8
_LARGEST_SEEK = 2**40  # a damaged file's last bytes may be any number
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class Footer(TypedDict):
    """How to read the file, and what it was built from."""

    columns: dict[str, int]  # where each starts in the file
    boundaries: list[int]  # the row at which each manifest starts, and then the number of rows
    fingerprint: str  # without paths: a corpus that has moved is the same corpus
    stamp: str  # of the manifests' files
    cwd: str | None  # set if audio was measured by a relative path
    unreadable: list[tuple[Clip, str]]  # what could not be measured, each with its manifest's folder
    has_secrets: bool  # a URL holds a password or a query


def write_index(file: BinaryIO, manifests: list[Manifest], stamp: str) -> None:
    footer = Footer(columns={}, boundaries=[0], fingerprint="", stamp=stamp, cwd=None, unreadable=[], has_secrets=False)
    columns = {name: array(code) for name, code in COLUMNS.items()}
    fingerprint = hashlib.sha256()
    size = 0

    for manifest in manifests:
        folder = manifest.listing.parent
        for line, utterance in _read_with_progress(manifest):
            if "://" in utterance.clip.path and has_secret(utterance.clip.path):
                footer["has_secrets"] = True
            frames = utterance.frames
            if frames is None:
                frames = _measure_and_note(utterance.clip, folder, footer)
            size += file.write(_as_bytes(_ENCODER.encode(utterance)))
            fingerprint.update(_as_bytes(f"{utterance.key}\0{utterance.text}\0{frames}\0"))
            columns["ends"].append(size)
            columns["lines"].append(line)
            columns["source_len"].append(frames)
            columns["target_len"].append(utterance.text_length)
        footer["boundaries"].append(len(columns["ends"]))
    footer["fingerprint"] = fingerprint.hexdigest()

    file.write(bytes(-size % _ALIGNMENT))
    for name, column in columns.items():
        footer["columns"][name] = file.tell()
        column.tofile(file)
    encoded_footer = json.dumps(footer).encode()
    file.write(encoded_footer)
    file.write(len(encoded_footer).to_bytes(_SIZE_BYTES, "little"))


def read_footer(file: BinaryIO) -> Footer:
    file.seek(-_SIZE_BYTES, os.SEEK_END)
    size = int.from_bytes(file.read(_SIZE_BYTES), "little") % _LARGEST_SEEK
    file.seek(-_SIZE_BYTES - size, os.SEEK_END)
    return json.loads(file.read(size))


def decode_utterance(data: bytes) -> Utterance:
    key, clip, *rest = json.loads(data)
    return Utterance(key, Clip(*clip), *rest)


def measure(clip: Clip, manifest_folder: Path) -> int:
    """Its frames, from the audio's header."""
    try:
        return count_frames(duration(clip.located(manifest_folder)))
    except BadUtterance:
        return UNREADABLE


def _measure_and_note(clip: Clip, manifest_folder: Path, footer: Footer) -> int:
    """A measured length depends on more than the manifest. The footer notes on what, so that the cache can check."""
    frames = measure(clip, manifest_folder)
    if not Path(clip.path).is_absolute():
        footer["cwd"] = str(Path.cwd())
    if frames == UNREADABLE:
        footer["unreadable"].append((clip, str(manifest_folder.resolve())))
    return frames


def _read_with_progress(manifest: Manifest) -> Iterable[tuple[int, Utterance]]:
    """The bar shows only on a terminal, and only if reading takes a while."""
    return tqdm(manifest.read(), f"indexing {manifest.path.name}", unit=" lines", delay=2, leave=False, disable=None)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can escape half a surrogate pair
