"""FunASR's dataset classes make the items and the batches; our index and plan say which."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from funasr.register import tables

from ds_train.config.settings import Settings
from ds_train.data.audio import BadUtterance, is_ours_to_read
from ds_train.data.corpus import Corpus, Place
from ds_train.data.index import ManifestIndex
from ds_train.data.manifest import list_manifests
from ds_train.data.plan import length_filters
from ds_train.data.survey import check_sample, place_of
from ds_train.errors import UserError, one_line
from ds_train.funasr_compat import audio, registry
from ds_train.funasr_compat.model import Built
from ds_train.funasr_compat.tokens import TagChecker
from ds_train.log import quietly

_OUR_INDEX = "DsTrainIndex"
_NO_LIMIT = 10**9  # datasets compare it with int32 tensors
_AUDIO_IN_A_PROMPT = re.compile(r"<\|startofspeech\|>!(.*?)<\|endofspeech\|>")


class IndexView:
    """Our index, in the shape that FunASR's datasets expect of theirs."""

    def __init__(self, path: str, ds_train_index: ManifestIndex, **_: Any) -> None:
        self._index = ds_train_index

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, row: int) -> dict[str, Any]:
        utterance = self._index[row]
        lengths = {"source_len": int(self._index.source_len[row]), "target_len": utterance.target_len}
        source = audio.Source.of(self._index.clip(row))
        return {"source": source, "target": utterance.target, "prompt": "<ASR>", **lengths, **utterance.tags}

    def get_source_len(self, item: Mapping[str, Any]) -> int:
        return item["source_len"]

    def get_target_len(self, item: Mapping[str, Any]) -> int:
        return item["target_len"]


tables.index_ds_classes[_OUR_INDEX] = IndexView


class FunasrSet:
    """Chat manifests, and users' own index classes, keep FunASR's reader."""

    def __init__(self, path: Path, built: Built, settings: Settings, *, training: bool) -> None:
        self.name = str(path)
        conf = settings.dataset_conf
        kind = registry.look_up("dataset", settings.dataset)
        reader = registry.look_up("dataset_conf.index_ds", conf.index_ds)
        self.index = ManifestIndex(path) if reader.__module__ == "funasr.datasets.audio_datasets.index_ds" else None
        if self.index and _is_stock(kind):
            check_sample(self.index, conf.max_bad_fraction)
        self.dataset = self._make_dataset(kind, path, built, training)
        self._accepts_empty = built.family.accepts_empty_targets and getattr(built.model, "predictor_bias", 1) > 0
        self._tags = TagChecker(built.tokenizer) if built.family.has_tags else None
        if self.index:
            self.source_len, self.target_len = (
                self.index.source_len.view(np.ndarray),
                self.index.target_len.view(np.ndarray),
            )
            self.boundaries, self.fingerprint = self.index.boundaries, self.index.fingerprint
        else:
            rows = range(len(self.dataset))
            self.source_len = np.fromiter(map(self.dataset.get_source_len, rows), np.int32)
            self.target_len = np.fromiter(map(self.dataset.get_target_len, rows), np.int32)
            self.boundaries, self.fingerprint = [0, len(rows)], hashlib.sha256(self.source_len.tobytes()).hexdigest()
        self.filters = length_filters(conf, self.source_len, self.target_len, already_filtered=not self.index)

    def load(self, row: int) -> Any:
        self._check_text(row)
        audio.failures.clear()
        item = self.dataset[row]
        if item is None:
            cause = f"{type(self.dataset).__name__} turns it down: its audio or its target is over that class's limits"
            raise audio.failures[0] if audio.failures else BadUtterance(cause)
        return item

    def verify(self, row: int) -> None:
        """Raises what `load` would for the text or the audio, without computing features."""
        self._check_text(row)
        source = self.source(row)
        if _is_stock(type(self.dataset)) and source and is_ours_to_read(source):
            audio.load(source, self.dataset.fs)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        return self.dataset.collator(items)

    def place(self, row: int) -> Place:
        if self.index:
            return place_of(self.index, row)
        item = self.item(row)
        return Place(str(item.get("key") or Path(self.source(row) or str(row)).stem), self.name, None)

    def item(self, row: int) -> Mapping[str, Any]:
        item = self.dataset.index_ds[row] if hasattr(self.dataset, "index_ds") else {}
        return item if isinstance(item, Mapping) else {}

    def source(self, row: int) -> str:
        item = self.item(row)
        in_prompt = _AUDIO_IN_A_PROMPT.search(str(item["user"][-1])) if item.get("user") else None
        return in_prompt[1] if in_prompt else item.get("source", "")

    def target(self, row: int) -> str:
        item = self.item(row)
        answer = item["assistant"][-1] if item.get("assistant") else item.get("target", "")
        return answer if isinstance(answer, str) else str(answer[0])

    def _check_text(self, row: int) -> None:
        if self.index:
            utterance = self.index[row]
            if not (self._accepts_empty or utterance.target.strip()):
                raise BadUtterance("the target is empty, and this model cannot train on that")
            if self._tags:
                self._tags.check(utterance.tags)

    def _make_dataset(self, kind: type, path: Path, built: Built, training: bool) -> Any:
        audio.use_our_reader(kind)
        options = {"batch_size": 1, "batch_type": "example"} | (built.options.get("dataset_conf") or {})
        options |= {"data_split_num": 1, "is_training": training}
        options |= {"index_ds": _OUR_INDEX, "ds_train_index": self.index} if self.index else {}
        list_manifests(path)
        try:
            with quietly():
                dataset = kind(str(path), frontend=built.frontend, tokenizer=built.tokenizer, **options)
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise UserError(f"{kind.__name__} cannot read {path}: {one_line(error)}") from error
        if any(map(_is_stock, kind.__mro__)):
            # These would swap a failed item for a random one, and cut batches that the plan has already sized.
            limits = {"retry": 1, "batch_size": _NO_LIMIT, "batch_size_token_max": _NO_LIMIT}
            vars(dataset).update({name: value for name, value in limits.items() if hasattr(dataset, name)})
            if not training and isinstance(getattr(dataset, "preprocessor_speech", None), audio.SpeedPerturbation):
                dataset.preprocessor_speech = None
        return dataset


def sets_of(corpus: Corpus) -> list[FunasrSet]:
    """Of a corpus that was made from a recipe."""
    return cast(list[FunasrSet], corpus.sets)


def find(corpus: Corpus, utterance: int) -> tuple[FunasrSet, int]:
    part, row = corpus.find(utterance)
    assert isinstance(part, FunasrSet)
    return part, row


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("funasr.")
