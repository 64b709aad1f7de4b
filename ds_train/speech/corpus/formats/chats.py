"""Reads the chat manifests of Fun-ASR-Nano and LLM-ASR: JSON objects with `messages`, whose text names the audio."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import structs

from ds_train.speech.audio.clips import Clip, default_key
from ds_train.speech.corpus.formats.json_lines import first_row, read_rows
from ds_train.speech.corpus.rows.channels import HOW_TO_MIX
from ds_train.speech.corpus.rows.clip_columns import ClipColumns, time_and_channel_keys, with_nested_columns
from ds_train.speech.corpus.rows.columns import audio_column_names
from ds_train.speech.corpus.rows.times import HOW_TO_IGNORE_TIMES
from ds_train.speech.corpus.rows.utterances import (
    KEYS_WITH_A_MEANING,
    LABEL_FIELDS,
    count_words,
    error_at,
    fields_of,
    number_in,
    without_secrets,
)
from ds_train.speech.corpus.source import Source, Utterance

START = "<|startofspeech|>"
END = "<|endofspeech|>"
AUDIO = re.compile(f"(?<={re.escape(START)}!).*?(?={re.escape(END)})")
# Fun-ASR-Nano's dataset reads these.
CONTEXT_KEYS = "hist_context hotwords asr_hotwords vad_segs word_list one_pass_result one_pass_wer noised".split()

_LENGTHS = ("speech_length", "text_length")
_OWN_KEYS = frozenset(["messages", "key", *_LENGTHS, *LABEL_FIELDS, *CONTEXT_KEYS])
_NEEDS_ONE_AUDIO = (
    f"a chat with times or a channel must name exactly one audio file.\n  {HOW_TO_IGNORE_TIMES} {HOW_TO_MIX}"
)


class ChatSource(Source):
    """Reads chat manifests.

    The back end checks that a chat's audio reaches the model, as that depends on the dataset.
    """

    version = 2
    fingerprints_nested_channels_of_mono = False

    def recognises(self, path: Path) -> bool:
        """Return whether the first JSON row has `messages`, and is not in FunASR's `source` and `target` format."""
        row = first_row(path)
        return "messages" in row and not {"source", "target"} <= row.keys()

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield one utterance for each chat, with its line number. The clip is the chat's first audio."""
        find_columns = lru_cache(self._find_columns)
        for number, record in read_rows(path, fraction=float):
            try:
                utterance = _parse(record)
            except ValueError as error:
                raise error_at(path, number, error) from None
            except RecursionError:
                raise error_at(path, number, "nested too deeply") from None
            self.notes.add_columns(record)
            self.notes.columns |= {key: key for key in record if key in _OWN_KEYS}
            if others := self._other_columns(record):
                utterance = self._with_other_columns(utterance, find_columns(tuple(others)), others, path, number)
            yield number, utterance

    def _with_other_columns(
        self, utterance: Utterance, columns: ClipColumns, others: dict[str, Any], path: Path, line: int
    ) -> Utterance:
        """Return a chat's utterance with the fields, the span and the channel that its extra keys give."""
        row = others | {"source": utterance.clip.path, "target": "", "key": utterance.key}
        part = columns.utterance(row, path, line)
        utterance = structs.replace(utterance, fields=part.fields | utterance.fields)
        if part.clip == Clip(part.clip.path):
            return utterance
        if len(audio_paths(utterance.chat)) != 1:
            raise error_at(path, line, _NEEDS_ONE_AUDIO)
        self.notes.fingerprints_starts = True
        has_span = part.clip.start > 0 or part.clip.end is not None
        frames = part.frames if has_span else utterance.frames
        return structs.replace(utterance, clip=part.clip, frames=frames, counts_samples=part.counts_samples)

    def _other_columns(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a chat's extra keys, with the times and channels from inside its objects and its messages."""
        others = {
            key: value for key, value in record.items() if key not in _OWN_KEYS and key not in KEYS_WITH_A_MEANING
        }
        messages = record["messages"]
        if not others and all(len(message) == 2 for message in messages):
            return {}

        counts = [len(AUDIO.findall(str(message["content"]))) for message in messages]
        for key in time_and_channel_keys(tuple(others)):
            if isinstance(others[key], list) and len(others[key]) == sum(counts):  # a value for each audio
                others[key] = _first(others[key])
        others = with_nested_columns(others, audio_column_names(self.options))
        for message, count in zip(messages, counts, strict=True):
            name = "audio" if count else "messages"  # times beside the audio's path are used
            nested = with_nested_columns({name: message.get("audio", {})}) | with_nested_columns({name: message})
            del nested[name]
            others = others | {key: value for key, value in nested.items() if key not in others}
        return others

    def _find_columns(self, keys: tuple[str, ...]) -> ClipColumns:
        """Record these JSON keys as the manifest's columns, and return a reader of the times and channels in them."""
        self.notes.add_columns(keys)
        return ClipColumns({key: key for key in keys}, self.options, self.notes)


def prompts_of(chat: str) -> tuple[str, ...]:
    """Return the contents of a chat's messages, apart from the assistant's. An empty `chat` has none."""
    messages = json.loads(chat)["messages"] if chat else []
    return tuple(message["content"] for message in messages if message["role"] != "assistant")


def audio_paths(chat: str) -> list[str]:
    """Return the audio paths that the messages of a chat name. `chat` is the record as JSON."""
    return [path for message in json.loads(chat)["messages"] for path in AUDIO.findall(message["content"])]


def without_paths(chat: str) -> str:
    """Return a chat's JSON with the audio paths removed."""
    return AUDIO.sub("", chat)


def _parse(record: Any) -> Utterance:
    """Check a chat's record, and turn it into an utterance. Raise `ValueError` if it is malformed."""
    if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
        raise ValueError('expected an object with a list of "messages"')
    messages = [_checked_message(message) for message in record["messages"]]
    paths = [path for message in messages for path in AUDIO.findall(message["content"])] or [""]

    # Some manifests give a list, with a value for each turn.
    firsts = {name: _first(record.get(name)) for name in ("key", *_LENGTHS)}
    if firsts["speech_length"] == -1:  # FunASR's mark for a length that is not known
        del firsts["speech_length"]
    frames = int(number_in(firsts, "speech_length") or 0) or None
    if frames is None and not any("ofspeech|>" in message["content"] for message in messages):
        frames = 0
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    text_length = int(number_in(firsts, "text_length") or sum(map(count_words, answers)))

    key = str(firsts["key"] or default_key(paths[-1]))
    texts = {name: without_secrets(value) for name, value in record.items() if isinstance(value, str)}
    fields = fields_of({name: value for name, value in texts.items() if name not in _LENGTHS})
    chat = json.dumps(record | texts | {"messages": messages}, ensure_ascii=False, sort_keys=True)
    return Utterance(key, Clip(paths[0]), _answer_to_first_audio(messages), frames, text_length, fields, chat)


def _checked_message(message: Any) -> dict[str, Any]:
    """Return a message with its content as a string. Raise `ValueError` if it lacks a role or a text content."""
    if not isinstance(message, dict) or "role" not in message or "content" not in message:
        raise ValueError('each message needs a "role" and a "content"')
    if type(message["content"]) not in (str, int):
        raise ValueError(f"a message's content must be text, not {json.dumps(message['content'])[:80]}")
    return message | {"content": str(message["content"])}


def _first(value: Any) -> Any:
    """Return the first item of a list, or None if the list is empty. Any other value is returned unchanged."""
    if isinstance(value, list):
        return next(iter(value), None)
    return value


def _answer_to_first_audio(messages: list[dict[str, Any]]) -> str:
    """Return the assistant's first message after the first audio, or "" if there is none."""
    has_seen_audio = False
    for message in messages:
        if has_seen_audio and message["role"] == "assistant":
            return message["content"]
        has_seen_audio = has_seen_audio or bool(AUDIO.search(message["content"]))
    return ""
