"""`Source`, the interface that a corpus format implements. The index, lengths, batching and checks are shared."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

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
    fields: dict[str, str]  # the other columns, such as the language
    chat: str = ""  # a chat manifest's whole record, as JSON; the rest then describes its first audio
    counts_samples: bool = False  # the span is in samples, until the index has looked up the file's rate


@dataclass(frozen=True)
class ReadOptions:
    """The settings that affect how a corpus is read, and so what its index holds."""

    columns: Mapping[str, str | None] = field(default_factory=dict)  # the name of each role's column; None: no column
    remeasure: bool = False
    raw_rate: int = USUAL_RATE  # the sample rate of audio without a header
    needs_text: bool = True  # False for noise and impulse responses
    keeps_unlabelled: bool = False  # audio without text gives an utterance with an empty text, and not an error
    keeps_line_breaks: bool = False  # of a transcript beside a recording, where they may mark its sentences
    joins_aishell_words: bool = False  # FunASR's reader removes a target's spaces if its path holds "aishell"

    @classmethod
    def of(cls, settings: DataSettings, raw_rate: int = USUAL_RATE) -> "ReadOptions":
        """Return the options for reading a corpus that `dataset_conf` asks for."""
        columns = {str(role): name for role, name in sorted(settings.columns.items())}
        return cls(columns, settings.remeasure, raw_rate)

    def ignores(self, role: str) -> bool:
        """Return whether the user has set a role, such as "start" or "channel", to null in `dataset_conf.columns`."""
        return role in self.columns and self.columns[role] is None


USUAL_OPTIONS = ReadOptions()

AnySource = TypeVar("AnySource", bound="Source")


class Source(ABC):
    """Reads one corpus format."""

    version = 1  # increase it when `read` gives something else for the same files, so that cached indexes are rebuilt
    options = USUAL_OPTIONS
    # A format turns these off where stored runs have a fingerprint that was computed without those channels.
    fingerprints_channels = True
    fingerprints_nested_channels_of_mono = True

    @cached_property
    def notes(self) -> Notes:
        """The record of the rows that `read` drops, and of the columns that it uses."""
        return Notes()

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Return whether a path is in this format.

        Args:
            path: Any existing file or folder. It need not be text.
        """

    @abstractmethod
    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Read the utterances of a manifest.

        `utils.text.read_lines` reads a text file in any usual encoding, and `rows.utterances.utterance_from` checks a
        row and turns it into an utterance.

        Args:
            path: A file or a folder that `recognises` has accepted.

        Yields:
            The line number, or 0 if the format has no lines, and the utterance.

        Raises:
            UserError: The manifest is malformed. The message names the file and the line.
        """

    def listing(self, path: Path) -> Path:
        """Return the file that the line numbers from `read` refer to."""
        return path

    def usual_folders(self, path: Path) -> list[Path]:
        """Return the folders where this format's relative audio paths usually start.

        The current folder and the folders above the listing are tried after these.
        """
        return [Path(), self.listing(path).parent]

    def defines_folder(self, path: Path) -> bool:
        """Return whether the format fixes where relative paths start.

        If so, a file of the same name in the current folder does not make a path ambiguous.
        """
        return False

    def files(self, path: Path) -> list[Path]:
        """Return every file that `read` may read. The index is rebuilt when one changes, appears or disappears."""
        return [path]

    def prepare(self, paths: list[Path]) -> None:  # noqa: B027  (most sources need nothing)
        """Create any extra files that the clips of these manifests need, such as a copy of their audio.

        It runs at every start, even if the index is cached and `read` does not run.
        """

    def with_options(self: AnySource, options: ReadOptions) -> AnySource:
        """Return a copy of this format reader that reads with these options."""
        source = copy.copy(self)
        source.options = options
        return source


@dataclass(frozen=True)
class Manifest:
    """A file or a folder that lists utterances, with the source that reads it."""

    path: Path
    source: Source
    merged_from: Path | None = None  # the folder that the user gave, if this is one of several files found in it

    @property
    def listing(self) -> Path:
        """The file that this manifest's line numbers refer to."""
        return self.source.listing(self.path)

    def folders(self) -> Folders:
        """Return a new resolver for this manifest's relative audio paths."""
        return Folders(
            self.listing, self.source.usual_folders(self.path), is_defined=self.source.defines_folder(self.path)
        )

    def files(self) -> list[Path]:
        """Return every file that reading this manifest may read."""
        return self.source.files(self.path)

    def read(self, notes: Notes) -> Iterator[tuple[int, Utterance]]:
        """Yield each utterance with its line number, and record the columns and the dropped rows in `notes`."""
        source = copy.copy(self.source)  # one source reads many manifests
        source.notes = notes
        return source.read(self.path)
