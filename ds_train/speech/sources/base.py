"""All that a corpus format has to provide. The index, lengths, batching and checks are shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ds_train.speech.audio import Clip


class Utterance(NamedTuple):
    """One recording, or a span of one, with its transcript."""

    key: str
    clip: Clip  # with its path as the corpus spells it; the index resolves a relative one
    text: str
    frames: int | None  # of 10 ms; None where the corpus does not say, and then the audio is measured
    text_length: int  # in words or characters, for the limits on length
    fields: dict[str, str]  # what else a model may want, such as the language


class Source(ABC):
    """Reads one corpus format."""

    version = 1  # raise it when `read` gives something else for the same files, so that cached indexes are rebuilt

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether the path, which exists, is in the format. It is asked about any file, and about folders too."""

    @abstractmethod
    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Each utterance with its line number. A mistake is a `UserError` that names the file and the line.

        `text.read_lines` reads a text file however it was saved, and `rows.utterance_from` checks a row.
        """

    def listing(self, path: Path) -> Path:
        """The file whose lines `read` numbers. Relative audio paths are also looked for beside it."""
        return path

    def files(self, path: Path) -> list[Path]:
        """Every file that `read` may read. The index is built again when one of them changes, comes or goes."""
        return [path]


@dataclass(frozen=True)
class Manifest:
    """A file or a folder that lists utterances, with the source that reads it."""

    path: Path
    source: Source

    @property
    def listing(self) -> Path:
        return self.source.listing(self.path)

    def files(self) -> list[Path]:
        return self.source.files(self.path)

    def read(self) -> Iterator[tuple[int, Utterance]]:
        return self.source.read(self.path)
