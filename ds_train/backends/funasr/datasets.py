"""FunASR's dataset classes make the items and the batches; our index and plan say which."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_train import patching
from ds_train.backends.funasr import audio, internals, registry
from ds_train.backends.funasr.indexes import FunasrsOwnIndex, OurIndexForFunasr, audio_of, entry_of, text_of
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.funasr.tokens import check_sensevoice_tags
from ds_train.config.settings import Settings
from ds_train.data.filters import length_filters
from ds_train.errors import UserError, one_line
from ds_train.log import quietly
from ds_train.speech.audio import BadUtterance, Clip, is_ours_to_read
from ds_train.speech.dataset import Index, SpeechDataset
from ds_train.speech.index import ManifestIndex
from ds_train.speech.sources import find_manifests
from ds_train.speech.survey import check_sample

_MODULE_OF_PLAIN_MANIFEST_READERS = "funasr.datasets.audio_datasets.index_ds"


class FunasrDataset(SpeechDataset):
    """The recipe's `dataset` class on one path.

    Our index takes the place of FunASR's plain manifest reader. Chat manifests, and users' own readers, keep theirs.
    """

    def __init__(self, path: Path, parts: ModelParts, settings: Settings, *, training: bool) -> None:
        conf = settings.dataset_conf
        dataset_class = registry.look_up("dataset", settings.dataset)
        reader_class = registry.look_up("dataset_conf.index_ds", conf.index_ds)
        options = _dataset_options(parts, training)

        index: Index
        uses_our_index = reader_class.__module__ == _MODULE_OF_PLAIN_MANIFEST_READERS
        if uses_our_index:
            index = ManifestIndex(path)
            if registry.is_stock(dataset_class):  # a user's class may mean anything by `source`
                check_sample(index, conf.max_bad_fraction)
            self._dataset = _instantiate(dataset_class, path, parts, options | OurIndexForFunasr.dataset_options(index))
        else:
            find_manifests(path)  # for its error, which is clearer than FunASR's
            self._dataset = _instantiate(dataset_class, path, parts, options)
            index = FunasrsOwnIndex(path, self._dataset)

        filters = length_filters(conf, index.source_len, index.target_len, already_filtered=not uses_our_index)
        super().__init__(index, filters)
        self._tokenizer = parts.tokenizer
        self._has_tags = parts.family.has_tags
        self._accepts_empty = parts.family.accepts_empty_targets and getattr(parts.model, "predictor_bias", 1) > 0

    def text(self, row: int) -> str:
        return text_of(self.entry(row))

    def clip(self, row: int) -> Clip | None:
        path = audio_of(self.entry(row))
        if not path:
            return None
        return audio.clip_of(path)

    def load(self, row: int) -> Any:
        self._check_text(row)
        audio.last_failure.clear()
        item = self._dataset[row]
        if item is not None:
            return item
        if audio.last_failure:
            raise audio.last_failure[0]
        name = type(self._dataset).__name__
        raise BadUtterance(f"{name} turns it down: its audio or its target is over that class's limits")

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        return self._dataset.collator(items)

    def verify(self, row: int) -> None:
        self._check_text(row)
        path = audio_of(self.entry(row))
        if registry.is_stock(type(self._dataset)) and path and is_ours_to_read(path):
            audio.load(path, self._dataset.fs)

    def entry(self, row: int) -> Mapping[str, Any]:
        """The row as the dataset class sees it. A user's class may have changed what the manifest says."""
        return entry_of(self._dataset, row)

    def _check_text(self, row: int) -> None:
        if not isinstance(self.index, ManifestIndex):
            return
        utterance = self.index[row]
        if not self._accepts_empty and not utterance.text.strip():
            raise BadUtterance("the target is empty, and this model cannot train on that")
        if self._has_tags:
            check_sensevoice_tags(self._tokenizer, utterance.fields)


def _dataset_options(parts: ModelParts, training: bool) -> dict[str, Any]:
    defaults = {"batch_size": 1, "batch_type": "example"}
    ours = {"data_split_num": 1, "is_training": training}  # our corpus does the slicing
    return defaults | parts.dataset_conf | ours


def _instantiate(dataset_class: type, path: Path, parts: ModelParts, options: dict[str, Any]) -> Any:
    internals.replace_audio_loader(dataset_class, audio.load)
    try:
        with quietly():
            dataset = dataset_class(str(path), frontend=parts.frontend, tokenizer=parts.tokenizer, **options)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(f"{dataset_class.__name__} cannot read {path}: {one_line(error)}") from error

    if any(map(registry.is_stock, dataset_class.__mro__)):
        internals.keep_batches_as_planned(dataset)
        perturbs_speed = isinstance(getattr(dataset, "preprocessor_speech", None), audio.SpeedPerturbation)
        if perturbs_speed and not options["is_training"]:
            patching.replace(dataset, "preprocessor_speech", None)
    return dataset
