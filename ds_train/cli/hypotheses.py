"""The file in which `ds-train evaluate` saves every hypothesis.

It holds the references too, so it must never land in a folder that the user will publish.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ds_train.checkpoint.exports import protected_place, require_writable_place
from ds_train.cli.models import NamedModel
from ds_train.data.seeds import fingerprint_of
from ds_train.utils import files
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import json_line

_FOLDER = Path("evaluation")
_ADVICE = "Choose another place with --hypotheses."
_BYTES_OF_A_NAME = 40  # five of them and the hash must fit in a file name


def check_path(path: Path, corpus: Path) -> None:
    """Refuse a `--hypotheses` that would write into an export or a hub's cache, or replace the corpus."""
    require_writable_place(path, _ADVICE)
    if path.is_file() and corpus.is_file() and path.samefile(corpus):
        raise UserError(f"--hypotheses {path} would replace the corpus. {_ADVICE}")


def default_path(models: Sequence[NamedModel], corpus: Path, corpus_fingerprint: str) -> Path | None:
    """Return a path in ./evaluation for the hypotheses, or warn and return None if that is in an export or hub cache.

    The name ends with a hash of the corpus, the weights and the decoding settings, so only a repeat replaces a file.
    """
    place = protected_place(_FOLDER)
    if place:
        log.warning(f"the hypotheses are not kept, because ./{_FOLDER} is within {place}. {_ADVICE}")
        return None
    labels = ".against.".join(map(_label, models))
    digest = fingerprint_of(corpus.resolve(), corpus_fingerprint, *map(_identity, models))
    return _FOLDER / f"{_plain(corpus.resolve().stem)}.{labels}.{digest}.jsonl"


def write(rows: Iterable[Mapping[str, object]], path: Path) -> None:
    """Write the rows as JSON lines, replacing the file atomically."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json_line(row) + "\n" for row in rows)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. {_ADVICE}") from error


def _label(model: NamedModel) -> str:
    """Return the part of the file's name that stands for this model and checkpoint."""
    names = [Path(model.name).resolve().name]
    if model.checkpoint:
        names.append(Path(model.checkpoint).name)
    return ".".join(map(_plain, names))


def _identity(model: NamedModel) -> list[object]:
    """Return the values that identify a model's hypotheses: the weight file's path and time, and decoding settings."""
    weights = model.folder.resolve() / model.weight_file
    identity: list[object] = [weights, model.decoding_settings]
    with suppress(OSError):  # the weights may be in shards
        identity.append(weights.stat().st_mtime_ns)
    return identity


def _plain(name: str) -> str:
    """Shorten a name for use in a file name, with "_" in place of spaces and glob characters."""
    short = name.encode(errors="replace")[:_BYTES_OF_A_NAME].decode(errors="ignore")
    return re.sub(r"[*?\[\]\s]+", "_", short).lstrip(".")
