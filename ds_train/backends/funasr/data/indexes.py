"""Adapters between our index and FunASR's `index_ds`, one for each direction."""

import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from funasr.register import tables

from ds_train.backends.funasr.data import audio, chats
from ds_train.backends.funasr.data.chats import ChatLines
from ds_train.backends.funasr.tokenizer.tags import LanguageTags
from ds_train.data.dataset import Location
from ds_train.speech.audio.clips import default_key
from ds_train.speech.corpus.index import ManifestIndex

_REGISTERED_NAME = "DsTrainIndex"


class IndexDsAdapter:
    """Our index, in the shape that FunASR's datasets expect of their `index_ds`."""

    def __init__(self, path: str, ds_train_index: ManifestIndex, ds_train_tags: LanguageTags | None, **_: Any) -> None:
        self._index = ds_train_index
        self._tags = ds_train_tags

    @staticmethod
    def dataset_options(index: ManifestIndex, tags: LanguageTags | None) -> dict[str, Any]:
        """Return the arguments that make a FunASR dataset read `index` through this adapter."""
        return {"index_ds": _REGISTERED_NAME, "ds_train_index": index, "ds_train_tags": tags}

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> dict[str, Any]:
        utterance = self._index[row]
        fields = utterance.fields
        if self._tags is not None:
            fields = self._tags.added_to(fields)
        return {
            "source": audio.ClipPath.of(self._index.clip(row)),
            "target": utterance.text,
            "prompt": "<ASR>",
            "source_len": int(self._index.source_len[row]),
            "target_len": utterance.text_length,
            **fields,
        }

    def get_source_len(self, item: Mapping[str, Any]) -> int:
        """Return an entry's `source_len`, the length of its audio that batches are planned with."""
        return item["source_len"]

    def get_target_len(self, item: Mapping[str, Any]) -> int:
        """Return an entry's `target_len`, the length of its transcript."""
        return item["target_len"]


tables.index_ds_classes[_REGISTERED_NAME] = IndexDsAdapter


class IndexFromDataset:
    """An `Index` over what a dataset has read with its own `index_ds`. It is used for users' own classes."""

    def __init__(self, path: Path, dataset: Any) -> None:
        rows = range(len(dataset))
        self.path = path
        self.source_len = np.fromiter(map(dataset.get_source_len, rows), np.int32)
        self.target_len = np.fromiter(map(dataset.get_target_len, rows), np.int32)
        self.audio_len = self.source_len
        self.boundaries = [0, len(rows)]
        self.fingerprint = hashlib.sha256(self.source_len.tobytes()).hexdigest()
        sorted_lengths = np.sort(self.source_len).tobytes() + np.sort(self.target_len).tobytes()
        self.contents_fingerprint = hashlib.sha256(sorted_lengths).hexdigest()
        self._dataset = dataset
        self._lines = None
        if rows and chats.is_chat(entry_of(dataset, 0)):
            self._lines = ChatLines(path, len(rows), partial(entry_of, dataset))
            self._lines.warn_of_lines_left_out()

    def location(self, row: int) -> Location:
        """Return a row's `Location`. If its line is unknown, the line is None and the manifest is the corpus's path."""
        entry = entry_of(self._dataset, row)
        key = entry.get("key") or default_key(audio_of(entry) or str(row))
        found = self._lines and self._lines.find(row)
        if not found:
            return Location(str(key), str(self.path), line=None)
        manifest, line = found
        return Location(str(key), str(manifest), line)

    def fields(self, row: int) -> dict[str, str]:
        """Return the string and number fields of a row's `index_ds` entry, as a dict of strings."""
        entry = entry_of(self._dataset, row)
        return {name: str(value) for name, value in entry.items() if isinstance(value, str | int | float)}


def entry_of(dataset: Any, row: int) -> Mapping[str, Any]:
    """Return a row of the dataset's `index_ds`, or {} if a user's class has none that we can read."""
    if not hasattr(dataset, "index_ds"):
        return {}
    entry = dataset.index_ds[row]
    if not isinstance(entry, Mapping):
        return {}
    return entry


def audio_of(entry: Mapping[str, Any]) -> str:
    """Return an entry's audio path, or "" if it has none. For a chat, this is the last audio that it names."""
    if chats.is_chat(entry):
        paths = [path for turn in chats.turns_of(entry) for path in turn.paths]
        if paths:
            return paths[-1]
    return entry.get("source", "")


def text_of(entry: Mapping[str, Any]) -> str:
    """Return an entry's transcript. For a chat, this is the answer to its last audio."""
    if chats.is_chat(entry):
        turns = chats.turns_until_last_audio(entry)
        if turns:
            return turns[-1].answer
    return chats.answer_text(entry.get("target", ""))
