"""Finds the line of each chat, where a user's class keeps FunASR's reader, which has no line numbers."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ds_train.backends.funasr.chats import answer_text
from ds_train.log import log
from ds_train.speech.sources import find_manifests

_FRAMES_PER_SPEECH_TOKEN = 8  # LLM-ASR's reader divides `speech_length` by this, and Fun-ASR-Nano's does not


class ChatLines:
    """Walks the manifests beside the chats that were read from them, which are in the same order."""

    def __init__(self, path: Path, count: int, entry_at: Callable[[int], Mapping[str, Any]]) -> None:
        self._files = [manifest.listing for manifest in find_manifests(path)]
        self._first_rows = []
        self._numbers = array("i")
        self._left_out = 0
        self._first_left_out = ""
        for file in self._files:
            self._first_rows.append(len(self._numbers))
            self._walk(file, count, entry_at)
        # A user's reader may reorder or rewrite chats, and then no line can be trusted.
        self._is_complete = len(self._numbers) == count

    def find(self, row: int) -> tuple[Path, int] | None:
        """The chat's manifest and line."""
        if not self._is_complete:
            return None
        return self._files[bisect_right(self._first_rows, row) - 1], self._numbers[row]

    def warn_of_lines_left_out(self) -> None:
        if self._is_complete and self._left_out:
            total = self._left_out + len(self._numbers)
            log.warning(
                f"{self._first_left_out}: FunASR's chat reader leaves this line out ({self._left_out:,} of {total:,} "
                "in all). It needs JSON without a byte-order mark, and speech_length and text_length within its limits."
            )

    def _walk(self, file: Path, count: int, entry_at: Callable[[int], Mapping[str, Any]]) -> None:
        with file.open(encoding="utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, start=1):
                row = len(self._numbers)
                if row < count and _gave(line, entry_at(row)):
                    self._numbers.append(number)
                elif line.strip():
                    self._left_out += 1
                    self._first_left_out = self._first_left_out or f"{file}, line {number}"


def _gave(line: str, entry: Mapping[str, Any]) -> bool:
    """Whether the reader made this chat of this line. Two lines may differ only in the lengths that it filters by."""
    try:
        record = json.loads(line.strip())
        speech_length = _length(record, "speech_length")
        speech_in_entry = max(0, entry["source_len"] - _length(record, "text_length"))
        return (
            _said_by("user", record) == entry["user"]
            and list(map(answer_text, _said_by("assistant", record))) == list(map(answer_text, entry["assistant"]))
            and speech_in_entry in (speech_length, speech_length // _FRAMES_PER_SPEECH_TOKEN)
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _said_by(role: str, record: Mapping[str, Any]) -> list[Any]:
    messages = [message for message in record["messages"] if message.get("role") == role]
    return [message["content"] for message in messages if "content" in message]


def _length(record: Mapping[str, Any], name: str) -> int:
    length = record.get(name, 0)
    if isinstance(length, list):  # one for each turn, of which the reader takes the first
        length = length[0]
    return max(0, int(length))
