"""Finds clips that are listed more than once.

Within a manifest, that suggests time columns that are not read. Across files, it suggests that the files are versions
of one corpus and not its shards.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ds_train.speech.corpus.formats.chats import prompts_of
from ds_train.speech.corpus.notes import Notes, field_of, plain_name
from ds_train.speech.corpus.rows.channels import channel_columns, may_count_channels
from ds_train.speech.corpus.rows.times import is_date, is_number_or_time, is_whole_span, names_of_ends
from ds_train.speech.corpus.rows.utterances import LABEL_FIELDS, error_at
from ds_train.speech.corpus.shards import how_to_choose
from ds_train.speech.corpus.source import Manifest, ReadOptions, Utterance
from ds_train.utils.errors import UserError

_ROW_NUMBERS = ("", "unnamed:_0", "__index_level_0__", "index_level_0")  # as pandas writes them


class RepeatedClips:
    """Finds clips that one manifest lists several times with different texts.

    It keeps 16 bytes for each row that has extra columns, and rereads only the repeated rows.
    """

    def __init__(self, options: ReadOptions) -> None:
        # Chats are usually skipped, because a prompt may have several answers.
        self._includes_chats = options.ignores("start")
        self._hashes = array("q")
        self._rows = array("q")

    def add(self, first_row: int, utterances: Sequence[Utterance]) -> None:
        """Record a hash of the clip and the chat prompts of each row that has extra columns, to find repeats later.

        `first_row` is the row number of the first utterance.
        """
        for row, utterance in enumerate(utterances, first_row):
            if utterance.fields and (self._includes_chats or not utterance.chat):
                # Chats may ask several things of one clip.
                self._hashes.append(hash((utterance.clip, prompts_of(utterance.chat))))
                self._rows.append(row)

    def refuse_several_texts(
        self, listing: Path, notes: Notes, options: ReadOptions, read_row: Callable[[int], tuple[int, Utterance]]
    ) -> None:
        """Raise a UserError if one clip has two texts, in rows that also differ in an unused numeric column.

        That column is probably a time or a channel. `read_row` returns a row's line and utterance.
        """
        if options.ignores("start"):
            return
        unused = [name for name, role in notes.columns.items() if not role]
        if options.ignores("channel"):
            unused = [name for name in unused if name not in channel_columns([name]) and not may_count_channels(name)]
        names = {_unprefixed_name(name): name for name in unused if plain_name(name) not in _ROW_NUMBERS}
        if not names:
            return

        for rows in self._repeated_rows():
            # A transcript and its translation, for example, have other labels and are not compared.
            first_rows: dict[object, tuple[int, Utterance]] = {}
            for line, utterance in map(read_row, rows):
                identity = (utterance.clip, *map(utterance.fields.get, LABEL_FIELDS))
                first_line, first = first_rows.setdefault(identity, (line, utterance))
                differing = [names[key] for key in _differing_numbers(first, utterance) if key in names]
                if differing and first.text != utterance.text:
                    raise error_at(
                        listing,
                        line,
                        "the same audio is listed with two transcripts: "
                        f"{utterance.clip.name} has a different text on line {first_line}, and the two rows differ in "
                        f"{' and '.join(differing)}, which is not used.\n"
                        "  If that is a time or a channel, name the columns in dataset_conf.columns: "
                        "{start: START, end: END} or {channel: CHANNEL}.\n"
                        "  If each transcript covers the whole clip, set dataset_conf.columns.start=null.",
                    )

    def describe_ignored_spans(
        self, listing: Path, notes: Notes, options: ReadOptions, read_row: Callable[[int], tuple[int, Utterance]]
    ) -> str:
        """Return an error message if `columns.start=null` ignores times that the manifest needs, or else "".

        The times are needed if one file has different texts at different times.
        """
        names = names_of_ends([name for name, role in notes.columns.items() if not role])
        if not (names and options.ignores("start")):
            return ""
        for rows in self._repeated_rows():
            first_line, first = read_row(rows[0])
            for line, utterance in map(read_row, rows[1:]):
                differing = [name for name in names if _times_differ(first, utterance, name)]
                if differing and first.text != utterance.text and first.clip == utterance.clip:
                    problem = (
                        f"{utterance.clip.name} has a different transcript on line {first_line}, "
                        "and the two rows differ in "
                        f"{' and '.join(differing)}. With dataset_conf.columns.start=null, each text would be paired "
                        "with the whole file.\n"
                        "  That setting applies to all the sets of a run. Remove it, and delete the time columns from "
                        "the sets whose audio is already cut."
                    )
                    return str(error_at(listing, line, problem))
        return ""

    def _repeated_rows(self) -> Iterator[list[int]]:
        """Yield the row numbers of each group of rows that list the same clip."""
        hashes = np.array(self._hashes, np.int64)
        values, counts = np.unique(hashes, return_counts=True)
        groups = defaultdict(list)
        for position in np.flatnonzero(np.isin(hashes, values[counts > 1])):
            groups[self._hashes[position]].append(self._rows[position])
        yield from groups.values()


class SharedClips:
    """Finds two files of a folder that list mostly the same clips, as two versions of a corpus do."""

    def __init__(self, options: ReadOptions) -> None:
        self._is_enabled = not options.ignores("start")  # a user's class may cut other spans from the same files
        self._hashes: dict[Path, dict[Path, array[int]]] = defaultdict(dict)  # by folder, and then by file

    def add(self, manifest: Manifest, audio_folder: Path | None, utterances: Sequence[Utterance]) -> None:
        """Record hashes of a manifest's clips, if the manifest is one of several that a folder was merged from."""
        if manifest.merged_from is None or not self._is_enabled:
            return
        hashes = self._hashes[manifest.merged_from].setdefault(manifest.path, array("q"))
        start = str(audio_folder)
        hashes.extend(
            hash((start, each.clip, prompts_of(each.chat), *map(each.fields.get, LABEL_FIELDS)))
            for each in utterances
            if each.clip.size is None  # audio inside an archive cannot be shared with another file
        )

    def refuse_editions(self) -> None:
        """Raise a UserError if two manifests of a folder share more than half of the smaller one's clips."""
        for folder, by_file in self._hashes.items():
            files = list(by_file)
            clips = [np.unique(np.array(hashes, np.int64)) for hashes in by_file.values()]
            sizes = np.array([len(each) for each in clips])
            owners = np.repeat(np.arange(len(files)), sizes)
            _, first_places, places = np.unique(np.concatenate(clips), return_index=True, return_inverse=True)
            for later, first_owners in enumerate(np.split(owners[first_places][places], sizes.cumsum()[:-1])):
                earlier, shared = np.unique(first_owners[first_owners != later], return_counts=True)
                is_most = (shared > 1) & (2 * shared > np.minimum(sizes[earlier], sizes[later]))
                if is_most.any():
                    names = " and ".join(str(files[each].relative_to(folder)) for each in (earlier[is_most][0], later))
                    raise UserError(
                        f"{folder} holds several editions of a corpus: {names} list {shared[is_most][0]:,} of the "
                        f"same clips. {how_to_choose(folder, files)}"
                    )


def _differing_numbers(one: Utterance, other: Utterance) -> Iterator[str]:
    """Yield the names of the fields in which two utterances hold different numbers or times."""
    for key, value in one.fields.items():
        other_value = other.fields.get(key)
        if value != other_value and is_number_or_time(value) and is_number_or_time(other_value):
            yield _unprefixed_name(key)


def _times_differ(one: Utterance, other: Utterance, column: str) -> bool:
    """Return whether two utterances hold different times in this column. Dates do not count."""
    values = {field_of(utterance.fields, column) for utterance in (one, other)}
    are_times = all((is_number_or_time(value) or is_whole_span(value)) and not is_date(value) for value in values)
    return len(values) == 2 and are_times


def _unprefixed_name(name: str) -> str:
    """Return a field's normalized name without the prefix `other_`."""
    return plain_name(name).removeprefix("other_")
