"""Our index in the place of FunASR's two chat readers. An utterance of any other format becomes a chat of one turn."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from funasr.register import tables
from msgspec import structs

from ds_train.backends.funasr import audio
from ds_train.data.dataset import Filter, Location
from ds_train.data.filters import Limit, filters_for
from ds_train.speech.index import ManifestIndex
from ds_train.speech.sources.chats import AUDIO, CONTEXT_KEYS, END, START

_REGISTERED_NAME = "DsTrainChats"
_USUAL_SYSTEM = "You are a helpful assistant."
_MAX_TEXT_LENGTH = 2048


@dataclass(frozen=True)
class ChatRules:
    """What differs between the readers."""

    frames_per_unit: int  # of the lengths that it filters and batches by
    max_source_length: int  # by default
    min_source_length: int | None  # None: it has no such limit
    prompt: str  # for an utterance that is no chat
    has_context: bool  # it passes on hotwords and the like, and supplies a missing system message

    def one_turn(self, audio_path: str, answer: str) -> list[dict[str, str]]:
        """The messages for an utterance that is no chat."""
        contents = {"system": _USUAL_SYSTEM, "user": f"{self.prompt}{START}!{audio_path}{END}", "assistant": answer}
        return [{"role": role, "content": content} for role, content in contents.items()]


LLM_ASR_RULES = ChatRules(8, 3000, None, "Transcribe speech:", has_context=False)
RULES_BY_MODULE = {
    "funasr.datasets.fun_asr_datasets.datasets": ChatRules(1, 8000, 10, "语音转写：", has_context=True),
    "funasr.datasets.openai_datasets.index_ds": LLM_ASR_RULES,
}


class ChatIndex:
    """An `Index` with the lengths that the reader would give: the speech and the text together."""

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
        """Runs of format version 1 knew a chat manifest by the lengths that passed the reader's limits."""
        left_out = [row for each in self.filters for row in each.rows]
        return hashlib.sha256(np.delete(self.source_len, left_out).tobytes()).hexdigest()

    def dataset_options(self) -> dict[str, Any]:
        """With these, a dataset takes this index in place of the recipe's reader."""
        return {"index_ds": _REGISTERED_NAME, "ds_train_index": self}

    def location(self, row: int) -> Location:
        return self._index.location(row)

    def fields(self, row: int) -> dict[str, str]:
        return self._index.fields(row)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """In the shape that FunASR's chat datasets expect."""
        record = self._record(row)
        said: dict[str, list[Any]] = {"system": [], "user": [], "assistant": []}
        for message in record["messages"]:
            if message["role"] in said:
                said[message["role"]].append(self._content(message))

        entry: dict[str, Any] = {**said, "source_len": int(self.source_len[row])}
        if self._rules.has_context:
            entry["system"] = said["system"] or [_USUAL_SYSTEM]
            entry["key"] = self._index[row].key
            entry |= {key: record[key] for key in CONTEXT_KEYS if key in record}
            if self._keeps_whole_record:
                entry["meta"] = record
        entry["system"] = entry["system"] * len(said["user"])
        return entry

    def get_source_len(self, entry: Mapping[str, Any]) -> int:
        return entry["source_len"]

    def get_target_len(self, entry: Mapping[str, Any]) -> int:
        return 0

    def _record(self, row: int) -> dict[str, Any]:
        """With the paths in it resolved."""
        utterance = self._index[row]
        if not utterance.chat:
            return {"messages": self._rules.one_turn(audio.spelt_out(self._index.clip(row)), utterance.text)}

        record = json.loads(utterance.chat)

        def spell_out(path: re.Match[str]) -> str:
            clip = structs.replace(utterance.clip, path=self._index.locate(row, path[0]))
            return path[0] and audio.spelt_out(clip)

        for message in record["messages"]:
            message["content"] = AUDIO.sub(spell_out, message["content"])
        return record

    def _content(self, message: Mapping[str, Any]) -> Any:
        if self._rules.has_context and message["role"] == "assistant" and "prev_content" in message:
            return [message["content"], {"prev_content": message["prev_content"]}]
        return message["content"]

    def _limits(self, speech_len: np.ndarray, conf: Mapping[str, Any]) -> list[Limit]:
        rules = self._rules
        limits = [
            Limit("over", "max_source_length", rules.max_source_length, speech_len),
            Limit("over", "max_target_length", _MAX_TEXT_LENGTH, self._index.target_len),
        ]
        if rules.min_source_length is not None:
            limits.append(Limit("under", "min_source_length", rules.min_source_length, speech_len))
        return [limit._replace(value=float(conf.get(limit.setting, limit.value))) for limit in limits]


def _given_index(path: str, ds_train_index: ChatIndex, **_: Any) -> ChatIndex:
    return ds_train_index


tables.index_ds_classes[_REGISTERED_NAME] = _given_index
