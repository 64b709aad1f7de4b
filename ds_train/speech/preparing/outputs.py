"""Writes a prepared corpus into its folder, and never over a file that the user has made or edited."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ds_train.speech.corpus.shards import JOURNAL
from ds_train.speech.corpus.writing import as_row
from ds_train.speech.preparing.journal import Journal
from ds_train.speech.preparing.pipeline import Line
from ds_train.utils.errors import UserError
from ds_train.utils.files import atomic_write

CLEAN, REJECTED, REVIEW = "clean.jsonl", "rejected.jsonl", "review.html"


def open_folder(folder: Path) -> Journal:
    """Return the folder's journal. Raise a UserError if the folder has an output that this command did not write.

    All ranks must call it.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder to write into.")
    journal = Journal(folder / JOURNAL)
    _require_own_outputs(folder, journal)
    return journal


def as_manifest(lines: Iterable[Line]) -> str:
    """Return lines as FunASR's JSON lines, each with its score. A rejected one also has its reason and hypothesis."""
    rows = []
    for utterance, (score, reason, hypothesis), problem in lines:
        row = {key: value for key, value in as_row(utterance).items() if key not in ("reason", "hypothesis")}
        row["score"] = score
        if reason:
            row |= {"reason": problem or reason, "hypothesis": hypothesis}
        rows.append(json.dumps(row, ensure_ascii=False) + "\n")
    return "".join(rows)


def write(folder: Path, texts: Mapping[str, str], journal: Journal) -> None:
    """Write each text under its name. Only rank 0 may call it."""
    _require_own_outputs(folder, journal)  # the user may have edited one while this job ran
    for name, text in texts.items():
        content = text.encode(errors="backslashreplace")
        journal.note(_written(name, content))
        with atomic_write(folder / name) as temporary:
            temporary.write_bytes(content)


def _require_own_outputs(folder: Path, journal: Journal) -> None:
    """Raise a UserError if writing would replace a file whose contents the journal does not know."""
    for path in (folder / name for name in (CLEAN, REJECTED, REVIEW)):
        if path.exists() and not (path.is_file() and _written(path.name, path.read_bytes()) in journal):
            raise UserError(
                f"{path} would be replaced, and `ds-train prepare` did not write it as it is now. Rename it, or choose "
                "another folder."
            )


def _written(name: str, content: bytes) -> object:
    """Return the journal's entry for a file that this command wrote."""
    return name, hashlib.sha256(content).hexdigest()
