"""Finds clips that are listed again: the sign of times that are not read, or of files that are no shards of one set."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ds_train.speech.corpus.formats.chats import questions_of
from ds_train.speech.corpus.notes import Notes, field_of, plain_name
from ds_train.speech.corpus.rows.channels import channel_columns, may_count_channels
from ds_train.speech.corpus.rows.times import is_date, is_number_or_time, is_whole_span, names_of_ends
from ds_train.speech.corpus.rows.utterances import LABEL_FIELDS, mistake
from ds_train.speech.corpus.shards import how_to_choose
from ds_train.speech.corpus.source import Manifest, ReadOptions, Utterance
from ds_train.utils.errors import UserError

_ROW_NUMBERS = ("", "unnamed:_0", "__index_level_0__", "index_level_0")  # as pandas writes them


class RepeatedClips:
    """Keeps 16 bytes for each row of one manifest that has further columns, and rereads only the repeated clips."""

    def __init__(self, options: ReadOptions) -> None:
        self._has_chats = options.ignores("start")  # otherwise a question may well have several answers
        self._hashes = array("q")
        self._rows = array("q")

    def add(self, first_row: int, utterances: Sequence[Utterance]) -> None:
        for row, utterance in enumerate(utterances, first_row):
            if utterance.fields and (self._has_chats or not utterance.chat):
                # Chats may ask several things of one clip.
                self._hashes.append(hash((utterance.clip, questions_of(utterance.chat))))
                self._rows.append(row)

    def refuse_several_texts(
        self, listing: Path, notes: Notes, options: ReadOptions, read_row: Callable[[int], tuple[int, Utterance]]
    ) -> None:
        """`read_row` returns a row's line and utterance."""
        if options.ignores("start"):
            return
        unused = [name for name, role in notes.columns.items() if not role]
        if options.ignores("channel"):
            unused = [name for name in unused if name not in channel_columns([name]) and not may_count_channels(name)]
        names = {_bare(name): name for name in unused if plain_name(name) not in _ROW_NUMBERS}
        if not names:
            return

        for rows in self._repeated():
            # A transcript and its translation, for example, have other labels and are not compared.
            first_rows: dict[object, tuple[int, Utterance]] = {}
            for line, utterance in map(read_row, rows):
                identity = (utterance.clip, *map(utterance.fields.get, LABEL_FIELDS))
                first_line, first = first_rows.setdefault(identity, (line, utterance))
                differing = [names[key] for key in _differing_numbers(first, utterance) if key in names]
                if differing and first.text != utterance.text:
                    raise mistake(
                        listing,
                        line,
                        f"{utterance.clip.name} has another text on line {first_line}, and the two rows differ in "
                        f"{' and '.join(differing)}, which is not used.\n"
                        "  If that is a time or a channel, name the columns in dataset_conf.columns: "
                        "{start: START, end: END} or {channel: CHANNEL}.\n"
                        "  If each text is of the whole clip, set dataset_conf.columns.start=null.",
                    )

    def describe_ignored_spans(
        self, listing: Path, notes: Notes, options: ReadOptions, read_row: Callable[[int], tuple[int, Utterance]]
    ) -> str:
        """Return the error for a file that is not cut though `columns.start` is null, or "" if there is none."""
        names = names_of_ends([name for name, role in notes.columns.items() if not role])
        if not (names and options.ignores("start")):
            return ""
        for rows in self._repeated():
            first_line, first = read_row(rows[0])
            for line, utterance in map(read_row, rows[1:]):
                differing = [name for name in names if _has_other_time(first, utterance, name)]
                if differing and first.text != utterance.text and first.clip == utterance.clip:
                    problem = (
                        f"{utterance.clip.name} has another text on line {first_line}, and the two rows differ in "
                        f"{' and '.join(differing)}. With dataset_conf.columns.start=null, each text would be paired "
                        "with the whole file.\n"
                        "  That setting applies to all the sets of a run. Remove it, and delete the time columns from "
                        "the sets whose audio is already cut."
                    )
                    return str(mistake(listing, line, problem))
        return ""

    def _repeated(self) -> Iterator[list[int]]:
        hashes = np.array(self._hashes, np.int64)
        values, counts = np.unique(hashes, return_counts=True)
        groups = defaultdict(list)
        for position in np.flatnonzero(np.isin(hashes, values[counts > 1])):
            groups[self._hashes[position]].append(self._rows[position])
        yield from groups.values()


class SharedClips:
    """Finds two files of a folder that list mostly the same clips, as two editions of a corpus do."""

    def __init__(self, options: ReadOptions) -> None:
        self._is_wanted = not options.ignores("start")  # a user's class may cut other spans from the same files
        self._hashes: dict[Path, dict[Path, array[int]]] = defaultdict(dict)  # by folder, and then by file

    def add(self, manifest: Manifest, audio_folder: Path | None, utterances: Sequence[Utterance]) -> None:
        if manifest.merged_from is None or not self._is_wanted:
            return
        hashes = self._hashes[manifest.merged_from].setdefault(manifest.path, array("q"))
        start = str(audio_folder)
        hashes.extend(
            hash((start, each.clip, questions_of(each.chat), *map(each.fields.get, LABEL_FIELDS)))
            for each in utterances
            if each.clip.size is None  # audio in an archive is that archive's alone
        )

    def refuse_editions(self) -> None:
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
    for key, value in one.fields.items():
        other_value = other.fields.get(key)
        if value != other_value and is_number_or_time(value) and is_number_or_time(other_value):
            yield _bare(key)


def _has_other_time(one: Utterance, other: Utterance, column: str) -> bool:
    values = {field_of(utterance.fields, column) for utterance in (one, other)}
    are_times = all((is_number_or_time(value) or is_whole_span(value)) and not is_date(value) for value in values)
    return len(values) == 2 and are_times


def _bare(name: str) -> str:
    return plain_name(name).removeprefix("other_")
