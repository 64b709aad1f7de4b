"""Checks the channels that a manifest names against its audio files."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from ds_train.speech.audio.clips import BadUtterance, Clip, is_url
from ds_train.speech.audio.reading import describe
from ds_train.speech.corpus.base_folder import Folders
from ds_train.speech.corpus.notes import Notes, field_of
from ds_train.speech.corpus.rows.channels import HOW_TO_MIX, columns_that_label_a_channel, may_count_channels
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.speech.corpus.source import Manifest, ReadOptions, Utterance

_FILES_OPENED = 200  # for each channel that is named
_URLS_OPENED = 10


class ChannelSurvey:
    """Looks for a multi-channel file for each channel number that a manifest names, by opening some files."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._opened: dict[int, set[tuple[str, int]]] = defaultdict(set)
        self._found: dict[int, tuple[int, int]] = {}  # by channel: a line, and the channel count of its file

    @property
    def found_multichannel_file(self) -> bool:
        """Whether any opened file has several channels.

        A corpus of mono files may also name channels, to say which side of a call each file was.
        """
        return bool(self._found)

    @property
    def has_impossible_channel(self) -> bool:
        """Whether some channel number is too high for its file, even if counted from 1.

        It may be a broadcaster's id.
        """
        return any(channel > channels for channel, (_, channels) in self._found.items())

    def add(self, line: int, clip: Clip) -> None:
        """Open the file of a clip that selects a channel, and record the line and channel count if there are several.

        Do nothing if such a file was already found for the clip's channel, or if enough files were tried.
        """
        if clip.channel is None or clip.channel in self._found:
            return
        opened = self._opened[clip.channel]
        file = (clip.path, clip.offset)
        if file in opened or len(opened) >= (_URLS_OPENED if is_url(clip.path) else _FILES_OPENED):
            return
        opened.add(file)
        channels = _count_channels(clip, self._folders)
        if channels > 1:
            self._found[clip.channel] = (line, channels)

    def require_counted_from_zero(self, listing: Path) -> None:
        """Raise a UserError if the manifest seems to count channels from 1.

        With channels 1 and 2 of a stereo file, the texts of the first channel would get the audio of the second.
        """
        lacking = {channel: found for channel, found in self._found.items() if channel >= found[1]}
        for channel, (line, channels) in lacking.items():
            # Beside a channel 0, one number that is too high may be a typo. Several cannot be channels.
            if 0 not in self._opened or len(lacking) > 1:
                raise error_at(
                    listing,
                    line,
                    f"the channel is {channel}, and the audio has the channels 0 to {channels - 1}.\n"
                    "  Count channels from 0, or write A and B. To mix them, set dataset_conf.columns.channel=null.",
                )


def is_channel_ambiguous(notes: Notes, utterances: Sequence[Utterance], options: ReadOptions) -> bool:
    """Return whether a manifest's first rows leave it unclear which column, if any, holds the channel."""
    if "channel" in options.columns:
        return False
    if any(utterance.clip.channel == 0 for utterance in utterances):
        return not _are_channels_clear(notes)
    return any(role == "channel" or may_count_channels(name) for name, role in notes.columns.items())


def resolve_channel_column(
    manifest: Manifest, notes: Notes, rows: Iterable[tuple[int, Utterance]], folders: Folders
) -> Manifest:
    """Choose the channel column from the rows' values, and return the manifest, with changed options if needed.

    For example, `channel_num` is a channel and not a count if it holds a 0. If `channel_id` holds 12 for a stereo file,
    no column is chosen and the channels are mixed.
    """

    def with_channel(column: str | None) -> Manifest:
        """Return the manifest with this column as its channel column. None mixes all channels."""
        options = manifest.source.options
        options = replace(options, columns={**options.columns, "channel": column})
        return replace(manifest, source=manifest.source.with_options(options))

    doubtful = list(filter(may_count_channels, notes.columns))
    survey = ChannelSurvey(folders)
    has_zero = False
    for line, utterance in rows:
        if utterance.clip.channel == 0:
            has_zero = True
            if _are_channels_clear(notes):
                return manifest
        if has_zero:
            continue
        survey.add(line, utterance.clip)
        for name in doubtful:
            if field_of(utterance.fields, name) in ("0", "0.0"):
                return with_channel(name)
    has_other_values = any(values.others for values in notes.channel_values.values() if values.channels)
    return with_channel(None) if survey.has_impossible_channel and not (has_zero or has_other_values) else manifest


def _are_channels_clear(notes: Notes) -> bool:
    """Return whether every column that is read as channels has values that can only mean audio channels."""
    return all(values.are_clear for name, values in notes.channel_values.items() if notes.verdicts[name])


def refuse_unclear_channels(listing: Path, notes: Notes, survey: ChannelSurvey) -> None:
    """Raise a UserError if a channel column mixes channels with other values, unless those are names.

    Also raise if the column holds only `FR` or only `FL`, and the survey found a file with several channels.
    """
    for name, values in notes.channel_values.items():
        is_used = notes.verdicts[name]
        if not values.channels or (values.are_names and not is_used):
            continue
        channel, channel_line = next(iter(values.channels.items()))
        for other, line in values.others.items():
            raise error_at(
                listing,
                line,
                f"the column {name} holds channels in some rows only: {channel!r} is one, and {other!r} is not.\n"
                f"  Write 0 and 1, or A and B, in all rows. {HOW_TO_MIX}",
            )
        if values.is_one_ambiguous_code and survey.found_multichannel_file:
            raise error_at(
                listing,
                channel_line,
                f"{name} is {channel!r} in every row, which may be an audio channel, or a place or a language.\n"
                f"  To read only that channel, set dataset_conf.columns.channel={name}. {HOW_TO_MIX}",
            )


class UnusedChannelLabels:
    """Detects audio whose rows name different channels with labels that select none, such as "agent" and "customer"."""

    def __init__(self, folders: Folders, notes: Notes, options: ReadOptions) -> None:
        self._folders = folders
        self._notes = notes
        self._is_enabled = not options.ignores("channel")
        self._names: list[str] = []
        self._columns_seen = 0
        self._cells = array("q")  # for each such row: the hash of its file, the hash of its labels, and its number

    def add(self, first_row: int, utterances: Sequence[Utterance]) -> None:
        """Record the file and the channel labels of each row that has such labels but selects no channel."""
        if self._is_enabled and self._columns_seen != len(self._notes.columns):
            self._columns_seen = len(self._notes.columns)
            self._names = columns_that_label_a_channel(list(self._notes.columns))
        if not self._names:
            return
        for row, utterance in enumerate(utterances, first_row):
            clip = utterance.clip
            if clip.channel is None and any(labels := self._labels(utterance)):
                self._cells.extend((hash((clip.path, clip.offset)), hash(labels), row))

    def refuse_mixing(self, listing: Path, read_row: Callable[[int], tuple[int, Utterance]]) -> None:
        """Raise a UserError if a multi-channel file has rows with different channel labels and different texts.

        Each text would be paired with the mix of all channels. `read_row` returns a row's line and utterance.
        """
        cells = np.array(self._cells, np.int64).reshape(-1, 3)
        files, labels, rows = cells[np.argsort(cells[:, 0], kind="stable")].T
        opened = set()
        for position in np.flatnonzero((files[1:] == files[:-1]) & (labels[1:] != labels[:-1])):
            if files[position] in opened:
                continue
            (first_line, first), (line, second) = (read_row(int(row)) for row in rows[position : position + 2])
            if first.text == second.text:
                continue
            if _count_channels(first.clip, self._folders) > 1:
                values = zip(self._names, self._labels(first), self._labels(second), strict=True)
                name, one, other = next(each for each in values if each[1] != each[2])
                raise error_at(
                    listing,
                    line,
                    f"{name} is {other!r} here and {one!r} on line {first_line}, but that does not tell which channel "
                    f"of {first.clip.name} each is.\n"
                    "  Write 0 and 1, or A and B, in a column named channel. "
                    "To mix the channels, set dataset_conf.columns.channel=null.",
                )
            opened.add(files[position])
            if len(opened) >= (_URLS_OPENED if is_url(first.clip.path) else _FILES_OPENED):
                return

    def _labels(self, utterance: Utterance) -> tuple[str | None, ...]:
        """Return the utterance's value in each column that labels a channel."""
        return tuple(field_of(utterance.fields, name) for name in self._names)


def _count_channels(clip: Clip, folders: Folders) -> int:
    """Return the number of channels in the clip's file, or 0 if it cannot be read."""
    try:
        return describe(structs.replace(clip, path=folders.locate(clip.path))).channels
    except BadUtterance:  # it is listed as unreadable when it is loaded
        return 0
