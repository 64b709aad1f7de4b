"""What a source records about a manifest besides its utterances: the columns used, and the rows dropped."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ds_train.speech.corpus.rows.channels import ChannelValues

_MAX_COLUMNS = 200  # JSON lines may have new keys in every row


class DroppedRow(NamedTuple):
    """A row of a corpus's files that gives no utterance."""

    key: str
    file: str
    line: int  # 0 where the file has no lines
    reason: str


@dataclass
class Notes:
    """What a source records while it reads one manifest. The index keeps it for start-up and `ds-train check`."""

    columns: dict[str, str] = field(default_factory=dict)  # each column's role, such as "target"; empty if unused
    dropped: list[DroppedRow] = field(default_factory=list)
    # For each column that is named like a time or a channel, whether its values really are times or channels.
    verdicts: dict[str, bool] = field(default_factory=dict)
    channel_values: dict[str, "ChannelValues"] = field(default_factory=dict)  # of columns that the user did not name
    fingerprints_starts: bool = False  # whether the start times of spans go into the fingerprint

    def add_columns(self, names: Iterable[str]) -> None:
        """Record column names that are new, with no role yet."""
        for name in names:
            if name and len(self.columns) < _MAX_COLUMNS:
                self.columns.setdefault(name, "")

    def drop(self, key: str, file: Path, line: int, reason: str) -> None:
        """Record a row that gives no utterance. It is counted at start-up, and listed in bad_data.jsonl."""
        self.dropped.append(DroppedRow(key, str(file), line, reason))


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Normalize a column's name for comparison: `Start (s)` becomes `start_s`."""
    return re.sub(r"[\s()-]+", "_", column.lower()).strip("_")


def field_of(fields: Mapping[str, str], column: str) -> str | None:
    """Return an utterance's value in one of the corpus's extra columns, or None.

    The value is looked up under the column's name, its normalized name, and that with `other_` in front.
    """
    plain = plain_name(column)
    return fields.get(column) or fields.get(plain) or fields.get(f"other_{plain}")


def words_in(column: str) -> list[str]:
    """Split a name such as `segStartTime` or `Start (s)` into words in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
