"""All that a corpus format has to provide. The index, lengths, batching and checks are shared."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from ds_train.config.settings import DataSettings
from ds_train.speech.audio.clips import Clip
from ds_train.speech.audio.reading import USUAL_RATE
from ds_train.speech.corpus.base_folder import Folders
from ds_train.speech.corpus.notes import Notes


class Utterance(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One recording, or a span of one, with its transcript."""

    key: str
    clip: Clip  # with its path as the corpus spells it; the index resolves a relative one
    text: str
    frames: int | None  # of 10 ms; None where the corpus does not say, and then the audio is measured
    text_length: int  # in words or characters, for the limits on length
    fields: dict[str, str]  # what else the corpus says of it, such as the language
    chat: str = ""  # a chat manifest's whole record, as JSON; the rest then describes its first audio
    counts_samples: bool = False  # the span is in samples, until the index has looked up the file's rate


@dataclass(frozen=True)
class ReadOptions:
    """What decides, beside the files, what an index holds."""

    columns: Mapping[str, str | None] = field(default_factory=dict)  # the name of each role's column; None: no column
    remeasure: bool = False
    raw_rate: int = USUAL_RATE  # of audio without a header
    needs_text: bool = True  # noise has none
    joins_aishell_words: bool = False  # FunASR's reader removes a target's spaces if its path holds "aishell"

    @classmethod
    def of(cls, settings: DataSettings, raw_rate: int = USUAL_RATE) -> "ReadOptions":
        columns = {str(role): name for role, name in sorted(settings.columns.items())}
        return cls(columns, settings.remeasure, raw_rate)

    def ignores(self, role: str) -> bool:
        """Tell whether the user has set the role to null in `dataset_conf.columns`."""
        return role in self.columns and self.columns[role] is None


USUAL_OPTIONS = ReadOptions()


class Source(ABC):
    """Reads one corpus format."""

    version = 1  # raise it when `read` gives something else for the same files, so that cached indexes are rebuilt
    options = USUAL_OPTIONS
    fingerprints_channels = True
    fingerprints_nested_channels_of_mono = True  # False where stored runs hold a fingerprint without them

    @cached_property
    def notes(self) -> Notes:
        """Where `read` records the rows that it drops, and the columns that it uses."""
        return Notes()

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether the path, which exists, is in the format. It is asked about any file, and about folders too."""

    @abstractmethod
    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Each utterance with its line number, or 0. A mistake is a `UserError` that names the file and the line.

        `text.read_lines` reads a text file however it was saved, and `rows.utterance_from` checks a row.
        """

    def listing(self, path: Path) -> Path:
        """The file whose lines `read` numbers."""
        return path

    def usual_folders(self, path: Path) -> list[Path]:
        """Where the format's relative paths start. The current folder and those above the listing are tried next."""
        return [Path(), self.listing(path).parent]

    def defines_folder(self, path: Path) -> bool:
        """Tell whether the format says where relative paths start, so that the current folder is no rival."""
        return False

    def files(self, path: Path) -> list[Path]:
        """Every file that `read` may read. The index is built again when one of them changes, comes or goes."""
        return [path]

    def prepare(self, paths: list[Path]) -> None:  # noqa: B027  (most sources need nothing)
        """Make what the clips need beside these files. It runs at every start, whether or not `read` does."""

    def with_options(self, options: ReadOptions) -> "Source":
        source = copy.copy(self)
        source.options = options
        return source


@dataclass(frozen=True)
class Manifest:
    """A file or a folder that lists utterances, with the source that reads it."""

    path: Path
    source: Source
    merged_from: Path | None = None  # the folder that was given, if only its name made this file one of the shards

    @property
    def listing(self) -> Path:
        return self.source.listing(self.path)

    def folders(self) -> Folders:
        return Folders(
            self.listing, self.source.usual_folders(self.path), is_defined=self.source.defines_folder(self.path)
        )

    def files(self) -> list[Path]:
        return self.source.files(self.path)

    def read(self, notes: Notes) -> Iterator[tuple[int, Utterance]]:
        source = copy.copy(self.source)  # one source reads many manifests
        source.notes = notes
        return source.read(self.path)
