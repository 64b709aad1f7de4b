"""The corpus formats. Each is a module here with one `Source`, listed in `SOURCES`."""

from pathlib import Path

from ds_train.errors import UserError
from ds_train.speech.sources.base import Manifest, Source
from ds_train.speech.sources.json_manifest import JsonSource
from ds_train.speech.sources.kaldi import KaldiSource
from ds_train.text import read_lines, refuse_stream

# The first source that recognises a path reads it, so a narrower format goes before a wider one.
SOURCES: tuple[Source, ...] = (KaldiSource(), JsonSource())
_DEFAULT_SOURCE = JsonSource()


def find_manifests(path: Path) -> list[Manifest]:
    """The manifests that a path in a recipe stands for: itself, or those that it lists."""
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"manifest not found: {path}")
    source = _source_of(path)
    if source is not None:
        return [Manifest(path, source)]

    manifests = []
    for number, line in read_lines(path):
        listed = _find_listed(line, path.parent)
        if listed is None:
            raise UserError(
                f"{path}, line {number}: manifest not found: {line[:200]}\n"
                "  A file that does not hold JSON is read as a list of manifests, one path a line."
            )
        # Lists do not nest, so the default source says what is wrong with a file in no format.
        manifests.append(Manifest(listed, _source_of(listed) or _DEFAULT_SOURCE))
    return manifests


def _source_of(path: Path) -> Source | None:
    refuse_stream(path)
    for source in SOURCES:
        if source.recognises(path):
            return source
    return None


def _find_listed(line: str, folder_of_list: Path) -> Path | None:
    for path in (Path(line), folder_of_list / line):
        try:
            if path.exists():
                return path
        except (OSError, ValueError):  # a name too long, or with a NUL in it
            continue
    return None
