"""Chat manifests for FunASR's LLM-based models.

This module parses a chat's turns and checks their audio. `ChatIndex` replaces FunASR's two chat readers, and turns an
utterance of any other format into a chat of one turn. `ChatLines` finds line numbers when a user's class keeps FunASR's
reader, which has none.
"""

import hashlib
import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from funasr.register import tables
from msgspec import structs

from ds_train.backends.funasr.data import audio
from ds_train.data.dataset import Filter, Location
from ds_train.data.filters import Limit, filters_for
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus.formats import find_manifests
from ds_train.speech.corpus.formats.chats import AUDIO, CONTEXT_KEYS, END, START
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.utils.log import log

_BETWEEN_TAGS = re.compile(f"{re.escape(START)}(.*?){re.escape(END)}")
HOW_TO_NAME_AUDIO = f"write {START}!PATH{END}"

_FRAMES_PER_SPEECH_TOKEN = 8  # LLM-ASR's reader divides `speech_length` by this, and Fun-ASR-Nano's does not

_REGISTERED_NAME = "DsTrainChats"
_DEFAULT_SYSTEM_MESSAGE = "You are a helpful assistant."
_MAX_TEXT_LENGTH = 2048


class Turn(NamedTuple):
    """One exchange of a chat."""

    system: str  # empty after the first turn
    user: str
    answer: str

    @property
    def prompt(self) -> str:
        """The system message and the user's message, joined by a newline."""
        return f"{self.system}\n{self.user}"

    @property
    def paths(self) -> list[str]:
        """The audio paths that the prompt names."""
        return [inside[1:] for inside in _BETWEEN_TAGS.findall(self.prompt) if inside.startswith("!")]


def is_chat(entry: Mapping[str, Any]) -> bool:
    """Return whether an `index_ds` entry is a chat, with lists of user and assistant messages."""
    return isinstance(entry.get("user"), list) and isinstance(entry.get("assistant"), list)


def turns_of(entry: Mapping[str, Any]) -> list[Turn]:
    """Return the turns of a chat entry. As in FunASR's datasets, a message without an answer is dropped."""
    turns = []
    system = "".join(map(str, entry.get("system", [])[:1]))
    for user, answer in zip(entry["user"], entry["assistant"], strict=False):
        turns.append(Turn(system, str(user), answer_text(answer)))
        system = ""
    return turns


def turns_until_last_audio(entry: Mapping[str, Any]) -> list[Turn]:
    """Return a chat's turns up to the last one with audio, which is the turn that is transcribed and scored.

    A chat without audio keeps all its turns.
    """
    turns = turns_of(entry)
    for count in range(len(turns), 0, -1):
        if turns[count - 1].paths:
            return turns[:count]
    return turns


def answer_text(answer: Any) -> str:
    """Return the text of an assistant's answer. An answer with `prev_content` is a list, which starts with the text."""
    if isinstance(answer, list | tuple) and answer:
        return str(answer[0])
    return str(answer)


def require_audio(entry: Mapping[str, Any], max_turns: int | None, *, holds_one_clip: bool) -> None:
    """Raise BadUtterance if a chat's messages do not name audio in a way that the dataset reads. No file is opened.

    FunASR's chat datasets would silently train on the text alone. Some turns may be only text. `holds_one_clip` says
    that the dataset keeps only one audio file for each chat.
    """
    turns = turns_of(entry)
    if not turns:
        raise BadUtterance("the chat holds no audio: it needs a user's message, and an assistant's answer")
    if not entry.get("system"):
        raise BadUtterance("the chat has no system message, and without one this dataset reads no audio")

    used_turns = turns[:max_turns]
    for turn in used_turns:
        _require_whole_tags(turn)
    clips = sum(len(turn.paths) for turn in used_turns)
    if clips == 0 and any(turn.paths for turn in turns):
        raise BadUtterance(f"the chat holds no audio within dataset_conf.multiturn_num_max={max_turns} turns")
    if clips == 0:
        raise BadUtterance(f"the chat holds no audio; in the user's message, {HOW_TO_NAME_AUDIO}")
    if clips > 1 and holds_one_clip:
        raise BadUtterance(f"the chat names {clips} audio files, and this dataset keeps only the last; split the chat")


def _require_whole_tags(turn: Turn) -> None:
    """Raise BadUtterance if a turn's audio tags are malformed, or name more than one file."""
    insides = _BETWEEN_TAGS.findall(turn.prompt)
    if turn.prompt.count(START) > len(insides):
        raise BadUtterance(f"the audio is not read, because {END} does not follow its path; {HOW_TO_NAME_AUDIO}")
    if turn.prompt.count(END) > len(insides):
        raise BadUtterance(f"the audio is not read, because {START} is missing; {HOW_TO_NAME_AUDIO}")
    if len(turn.paths) < len(insides):
        raise BadUtterance(f"the audio is not read, because the ! before its path is missing; {HOW_TO_NAME_AUDIO}")
    if "" in turn.paths:
        raise BadUtterance(f"the audio's path is empty; {HOW_TO_NAME_AUDIO}")
    if len(turn.paths) > 1:
        raise BadUtterance("one message names several audio files, and only the last is used; give each a turn")


class ChatLines:
    """Finds the manifest line of each chat that FunASR's reader has read, by comparing both in order."""

    def __init__(self, path: Path, count: int, entry_at: Callable[[int], Mapping[str, Any]]) -> None:
        self._files = [manifest.listing for manifest in find_manifests(path)]
        self._first_rows = []
        self._numbers = array("i")
        self._left_out = 0
        self._first_left_out = ""
        for file in self._files:
            self._first_rows.append(len(self._numbers))
            self._match_lines(file, count, entry_at)
        # A user's reader may reorder or rewrite chats, and then no line can be trusted.
        self._is_complete = len(self._numbers) == count

    def find(self, row: int) -> tuple[Path, int] | None:
        """Return the manifest and the line number of a chat, or None if the chats could not be matched to lines."""
        if not self._is_complete:
            return None
        return self._files[bisect_right(self._first_rows, row) - 1], self._numbers[row]

    def warn_of_lines_left_out(self) -> None:
        """Warn if FunASR's reader skipped lines of the manifests."""
        if self._is_complete and self._left_out:
            total = self._left_out + len(self._numbers)
            log.warning(
                f"{self._first_left_out}: FunASR's chat reader leaves this line out ({self._left_out:,} of {total:,} "
                "in all). It needs JSON without a byte-order mark, and speech_length and text_length within its limits."
            )

    def _match_lines(self, file: Path, count: int, entry_at: Callable[[int], Mapping[str, Any]]) -> None:
        """Record the line number of each chat that came from this manifest, and count the lines that gave no chat.

        Call it for the manifests in order: matching continues from the first chat that has no line yet.
        """
        with file.open(encoding="utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, start=1):
                row = len(self._numbers)
                if row < count and _line_matches_entry(line, entry_at(row)):
                    self._numbers.append(number)
                elif line.strip():
                    self._left_out += 1
                    self._first_left_out = self._first_left_out or f"{file}, line {number}"


def _line_matches_entry(line: str, entry: Mapping[str, Any]) -> bool:
    """Return whether FunASR's reader made this chat entry from this manifest line.

    The lengths are compared too, because two lines may differ only in the lengths that the reader filters by.
    """
    try:
        record = json.loads(line.strip())
        speech_length = _length(record, "speech_length")
        speech_in_entry = max(0, entry["source_len"] - _length(record, "text_length"))
        return (
            _contents_of_role("user", record) == entry["user"]
            and list(map(answer_text, _contents_of_role("assistant", record)))
            == list(map(answer_text, entry["assistant"]))
            and speech_in_entry in (speech_length, speech_length // _FRAMES_PER_SPEECH_TOKEN)
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _contents_of_role(role: str, record: Mapping[str, Any]) -> list[Any]:
    """Return the contents of a chat record's messages from one role."""
    messages = [message for message in record["messages"] if message.get("role") == role]
    return [message["content"] for message in messages if "content" in message]


def _length(record: Mapping[str, Any], name: str) -> int:
    """Return a length field of a chat record, such as `speech_length`: the first of a list, or 0 if it is missing."""
    length = record.get(name, 0)
    if isinstance(length, list):  # one for each turn, of which the reader takes the first
        length = length[0]
    return max(0, int(length))


@dataclass(frozen=True)
class ChatRules:
    """The limits and the defaults that differ between FunASR's two chat readers."""

    frames_per_unit: int  # the unit, in frames, of the lengths that the reader filters and batches by
    max_source_length: int  # by default
    min_source_length: int | None  # None: it has no such limit
    prompt: str  # for an utterance that is not a chat
    has_context: bool  # it passes on hotwords and the like, and supplies a missing system message

    def one_turn(self, audio_path: str, answer: str) -> list[dict[str, str]]:
        """Return the messages that turn a plain utterance into a chat of one turn."""
        contents = {
            "system": _DEFAULT_SYSTEM_MESSAGE,
            "user": f"{self.prompt}{START}!{audio_path}{END}",
            "assistant": answer,
        }
        return [{"role": role, "content": content} for role, content in contents.items()]


LLM_ASR_RULES = ChatRules(8, 3000, None, "Transcribe speech:", has_context=False)
RULES_BY_MODULE = {
    "funasr.datasets.fun_asr_datasets.datasets": ChatRules(1, 8000, 10, "语音转写：", has_context=True),
    "funasr.datasets.openai_datasets.index_ds": LLM_ASR_RULES,
}


class ChatIndex:
    """An `Index` of chats. As in FunASR's readers, `source_len` counts the speech and the text together."""

    def __init__(self, index: ManifestIndex, rules: ChatRules, dataset_conf: Mapping[str, Any]) -> None:
        self._index = index
        self._rules = rules
        self._keeps_whole_record = bool(dataset_conf.get("save_meta"))
        speech_len = index.source_len // rules.frames_per_unit
        self.path = index.path
        self.source_len = np.where(speech_len < 0, speech_len, speech_len + index.target_len)
        self.target_len = np.zeros_like(self.source_len)
        self.audio_len = index.audio_len
        self.boundaries = [0, len(index)]
        self.fingerprint = index.fingerprint
        self.contents_fingerprint = index.contents_fingerprint
        self.filters: list[Filter] = filters_for(self._limits(speech_len, dataset_conf), speech_len)

    @property
    def former_fingerprint(self) -> str:
        """The fingerprint that runs of format version 1 stored: a hash of the lengths within the reader's limits."""
        left_out = [row for each in self.filters for row in each.rows]
        return hashlib.sha256(np.delete(self.source_len, left_out).tobytes()).hexdigest()

    def dataset_options(self) -> dict[str, Any]:
        """Return the arguments that make a FunASR dataset use this index in place of the recipe's reader."""
        return {"index_ds": _REGISTERED_NAME, "ds_train_index": self}

    def location(self, row: int) -> Location:
        """Return a row's `Location`: its key, manifest and line."""
        return self._index.location(row)

    def fields(self, row: int) -> dict[str, str]:
        """Return a row's extra manifest fields by name, such as its speaker."""
        return self._index.fields(row)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return a row as the entry that FunASR's chat datasets expect."""
        record = self._record(row)
        contents: dict[str, list[Any]] = {"system": [], "user": [], "assistant": []}
        for message in record["messages"]:
            if message["role"] in contents:
                contents[message["role"]].append(self._content(message))

        entry: dict[str, Any] = {**contents, "source_len": int(self.source_len[row])}
        if self._rules.has_context:
            entry["system"] = contents["system"] or [_DEFAULT_SYSTEM_MESSAGE]
            entry["key"] = self._index[row].key
            entry |= {key: record[key] for key in CONTEXT_KEYS if key in record}
            if self._keeps_whole_record:
                entry["meta"] = record
        entry["system"] = entry["system"] * len(contents["user"])
        return entry

    def get_source_len(self, entry: Mapping[str, Any]) -> int:
        """Return a chat's planned length, which counts its audio and its text."""
        return entry["source_len"]

    def get_target_len(self, entry: Mapping[str, Any]) -> int:
        """Return 0, because a chat's text is counted in its source length."""
        return 0

    def _record(self, row: int) -> dict[str, Any]:
        """Return a row as a chat record with its audio paths resolved. A plain utterance becomes a chat of one turn."""
        utterance = self._index[row]
        if not utterance.chat:
            return {"messages": self._rules.one_turn(audio.encode_clip(self._index.clip(row)), utterance.text)}

        record = json.loads(utterance.chat)

        def encode_path(path: re.Match[str]) -> str:
            clip = structs.replace(utterance.clip, path=self._index.locate(row, path[0]))
            return path[0] and audio.encode_clip(clip)

        for message in record["messages"]:
            message["content"] = AUDIO.sub(encode_path, message["content"])
        return record

    def _content(self, message: Mapping[str, Any]) -> Any:
        """Return a message's content, or `[content, {"prev_content": ...}]` for an answer that has `prev_content`.

        The list is returned only under the rules of Fun-ASR-Nano's reader (`has_context`).
        """
        if self._rules.has_context and message["role"] == "assistant" and "prev_content" in message:
            return [message["content"], {"prev_content": message["prev_content"]}]
        return message["content"]

    def _limits(self, speech_len: np.ndarray, conf: Mapping[str, Any]) -> list[Limit]:
        """Return the length limits that FunASR's chat reader would apply, with any values that `dataset_conf` sets."""
        rules = self._rules
        limits = [
            Limit("over", "max_source_length", rules.max_source_length, speech_len),
            Limit("over", "max_target_length", _MAX_TEXT_LENGTH, self._index.target_len),
        ]
        if rules.min_source_length is not None:
            limits.append(Limit("under", "min_source_length", rules.min_source_length, speech_len))
        return [limit._replace(value=float(conf.get(limit.setting, limit.value))) for limit in limits]


def _given_index(path: str, ds_train_index: ChatIndex, **_: Any) -> ChatIndex:
    """Return the index that was passed in. This is registered as an `index_ds`, so that a dataset uses our index."""
    return ds_train_index


tables.index_ds_classes[_REGISTERED_NAME] = _given_index
