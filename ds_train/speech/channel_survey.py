"""Compares the channels that a manifest names with the audio behind it."""

from collections import defaultdict
from pathlib import Path

from msgspec import structs

from ds_train.speech.audio import describe
from ds_train.speech.clips import BadUtterance, Clip, is_url
from ds_train.speech.folders import Folders
from ds_train.speech.sources.rows import mistake

_FILES_OPENED = 200  # for each channel that is named
_URLS_OPENED = 10


class ChannelSurvey:
    """Opens files until it has found one with several channels for each channel that the manifest names."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._opened: dict[int, set[tuple[str, int]]] = defaultdict(set)
        self._found: dict[int, tuple[int, int]] = {}  # for a named channel: a line, and the channels of its file

    @property
    def channels_matter(self) -> bool:
        """Whether any file has several. A corpus of mono files may still say which side of a call each was."""
        return bool(self._found)

    def add(self, line: int, clip: Clip) -> None:
        if clip.channel is None or clip.channel in self._found:
            return
        opened = self._opened[clip.channel]
        file = (clip.path, clip.offset)
        if file in opened or len(opened) >= (_URLS_OPENED if is_url(clip.path) else _FILES_OPENED):
            return
        opened.add(file)
        try:
            channels = describe(structs.replace(clip, path=self._folders.locate(clip.path))).channels
        except BadUtterance:  # it is listed as unreadable when it is loaded
            return
        if channels > 1:
            self._found[clip.channel] = (line, channels)

    def require_counted_from_zero(self, listing: Path) -> None:
        """Refuse channels 1 and 2 of a stereo file, since the texts of the first would get the second's audio."""
        for channel, (line, channels) in self._found.items():
            if channel >= channels and 0 not in self._opened:
                raise mistake(
                    listing,
                    line,
                    f"the channel is {channel}, and the audio has the channels 0 to {channels - 1}.\n"
                    "  Count channels from 0, or write A and B. To mix them, set dataset_conf.columns.channel=null.",
                )
