"""Wraps FunASR's dataset classes. They load and collate utterances, and our index and batch plan choose which."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from funasr.datasets.openai_datasets.datasets import OpenAIDataset

from ds_train.backends.funasr import fit, internals, registry
from ds_train.backends.funasr.data import audio, chats
from ds_train.backends.funasr.data.chats import RULES_BY_MODULE, ChatIndex
from ds_train.backends.funasr.data.indexes import IndexDsAdapter, IndexFromDataset, audio_of, entry_of, text_of
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.funasr.tokenizer.tags import LanguageTags, check_sensevoice_tags, language_in
from ds_train.config.settings import Settings
from ds_train.data.bad_data import is_too_many, too_many_error
from ds_train.data.corpus import LeftOut
from ds_train.data.dataset import Filter, evenly_spaced
from ds_train.data.filters import length_filters
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import USUAL_RATE
from ds_train.speech.checks.survey import check_sample, require_planned_length
from ds_train.speech.corpus.formats import find_paths
from ds_train.speech.corpus.formats.chats import audio_paths
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.dataset import Index, SpeechDataset
from ds_train.utils import patching
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log, quietly

_MODULE_OF_PLAIN_MANIFEST_READERS = "funasr.datasets.audio_datasets.index_ds"
_ROWS_CHECKED_AT_START = 5000


def read_options_of(parts: ModelParts, settings: Settings) -> ReadOptions:
    """Return the options with which a corpus is read for this model."""
    options = ReadOptions.of(settings.dataset_conf, getattr(parts.frontend, "fs", USUAL_RATE))
    return replace(options, joins_aishell_words=True)  # the AISHELL recipes rely on it


class FunasrDataset(SpeechDataset):
    """One corpus, read with the recipe's `dataset` class.

    Our index replaces FunASR's manifest readers. A user's own reader is kept, and so is the reader of a user's chat
    dataset.
    """

    def __init__(
        self, path: Path, parts: ModelParts, settings: Settings, *, training: bool, rows: np.ndarray | None = None
    ) -> None:
        conf = settings.dataset_conf
        dataset_class = registry.look_up("dataset", settings.dataset)
        reader_module = registry.look_up("dataset_conf.index_ds", conf.index_ds).__module__
        options = _dataset_options(parts, training)
        read_options = read_options_of(parts, settings)
        is_stock = registry.is_stock(dataset_class)  # a user's class may mean anything by `source`
        self._languages = LanguageTags(parts.tokenizer) if parts.family.has_tags else None

        index: Index
        reader_filters: list[Filter] | None = None
        if reader_module == _MODULE_OF_PLAIN_MANIFEST_READERS:
            index = ManifestIndex(path, read_options, rows)
            if is_stock:
                check_sample(index, conf.max_bad_fraction)
            self._warn_of_unknown_language(index)
            options |= IndexDsAdapter.dataset_options(index, self._languages)
            self._dataset = _instantiate(dataset_class, path, parts, options)
        elif reader_module in RULES_BY_MODULE and is_stock:
            utterances = ManifestIndex(path, read_options, rows)
            check_sample(utterances, conf.max_bad_fraction)
            index = ChatIndex(utterances, RULES_BY_MODULE[reader_module], parts.dataset_conf)
            reader_filters = index.filters
            self._dataset = _instantiate(dataset_class, path, parts, options | index.dataset_options())
        elif rows is not None:
            raise UserError("valid_data_set_list=auto cannot split what your own class reads. Give a validation set.")
        else:
            find_paths(path)  # raises a clearer error than FunASR's if the path is wrong
            self._dataset = _instantiate(dataset_class, path, parts, options)
            index = IndexFromDataset(path, self._dataset)
            reader_filters = []

        super().__init__(index, length_filters(conf, index.source_len, index.target_len, reader_filters))
        if isinstance(index, ChatIndex):
            self.manifests = utterances
            self.former_fingerprint = index.former_fingerprint
        self._tokenizer = parts.tokenizer
        self._accepts_empty = parts.family.accepts_empty_targets and getattr(parts.model, "predictor_bias", 1) > 0
        self._advice = fit.dataset_advice(parts.model)
        self._loads_as_stock = registry.is_stock(type(self._dataset).__getitem__)
        self.is_read_as_listed = self._loads_as_stock and self.manifests is not None
        self._suits_model = settings.dataset == parts.family.dataset
        if not isinstance(index, ManifestIndex):
            self._refuse_too_many_without_audio(conf.max_bad_fraction)

    def text(self, row: int) -> str:
        """Return the row's transcript as the dataset class sees it."""
        is_unchanged = type(getattr(self._dataset, "index_ds", None)) is IndexDsAdapter
        if is_unchanged and isinstance(self.index, ManifestIndex):
            return self.index[row].text  # building the whole entry would look for the audio on disk
        return text_of(self.entry(row))

    def targets(self, row: int) -> list[str]:
        """Return the texts that the tokenizer gets for this row: a chat's answers, or the preprocessed transcript.

        The list is empty if preprocessing fails.
        """
        if not isinstance(self.index, ManifestIndex) and chats.is_chat(self.entry(row)):
            return [turn.answer for turn in chats.turns_of(self.entry(row))]
        text = self.text(row)
        preprocess = getattr(self._dataset, "preprocessor_text", None)
        if not preprocess:
            return [text]
        try:
            return [str(preprocess(text))]
        except Exception:  # loading the utterance will fail in the same way, and report it as bad
            return []

    def clip(self, row: int) -> Clip | None:
        """Return the row's audio clip, or None if its entry names none."""
        path = audio_of(self.entry(row))
        if not path:
            return None
        return audio.clip_of(path)

    def load(self, row: int) -> Any:
        """Return the dataset class's item for a row, with any augmentation. Raise BadUtterance if it is unusable."""
        self._check_text(row)
        self.require_audio(row)
        audio.last_failure.clear()
        rates_read = []

        def check_and_augment(samples: np.ndarray, rate: int) -> np.ndarray:
            rates_read.append(rate)
            self._require_planned_length(row, len(samples) / rate)
            return self.augmentation(samples, rate) if self.augmentation else samples

        with audio.with_audio_transform(check_and_augment):
            item = self._read_item(row)
        if item is not None:
            _require_speech(item)
            if self.augmentation and not rates_read:
                raise BadUtterance("noise and reverb need a dataset that reads its audio with FunASR's loader")
            return item
        if audio.last_failure:
            raise audio.last_failure[0]
        name = type(self._dataset).__name__
        raise BadUtterance(f"{name} turns it down: its audio or its target is over that class's limits")

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Join loaded utterances into a batch, with the FunASR dataset's own collator."""
        return self._dataset.collator(items)

    def verify(self, row: int) -> None:
        """Raise BadUtterance if the row's text is unusable, or its audio is unreadable or much longer than planned.

        No features are computed. If the dataset class is a user's own, no audio is read.
        """
        self._check_text(row)
        self.require_audio(row)
        if not registry.is_stock(type(self._dataset)):
            return
        for path in self._audio_paths(row):
            if path:
                rate = self._dataset.fs
                self._require_planned_length(row, len(audio.load(path, rate)) / rate)

    def require_audio(self, row: int) -> None:
        """Raise BadUtterance for a chat whose messages name no audio that the dataset would read.

        No file is opened. Plain utterances pass, and so does any row that a user's own class loads.
        """
        if isinstance(self.index, ManifestIndex) or not self._loads_as_stock:
            return
        entry = self.entry(row)
        if chats.is_chat(entry):
            chats.require_audio(entry, self._max_turns(), holds_one_clip=isinstance(self._dataset, OpenAIDataset))

    def entry(self, row: int) -> Mapping[str, Any]:
        """Return the row's dict from the dataset's `index_ds`, such as `source` and `target`, or {} if it has none.

        A user's class may have changed what the manifest says.
        """
        return entry_of(self._dataset, row)

    def _require_planned_length(self, row: int, seconds: float) -> None:
        """Raise BadUtterance if the audio is much longer than the length that the batch plan used.

        Chat datasets and a user's own loading code are not checked.
        """
        if isinstance(self.index, ManifestIndex) and self._loads_as_stock:
            require_planned_length(self.index, row, seconds)

    def _read_item(self, row: int) -> Any:
        """Return the dataset class's item for a row, which is None if the class rejects the row.

        If FunASR's own loading code fails in a way that suggests the wrong `dataset` or `index_ds`, raise BadUtterance
        with advice. Other errors are raised unchanged.
        """
        try:
            return self._dataset[row]
        except fit.MISMATCH_ERRORS as error:
            lacks_a_field = isinstance(error, KeyError)  # usually caused by the wrong `index_ds`
            if self._loads_as_stock and (lacks_a_field or not self._suits_model):
                name = type(self._dataset).__name__
                raise BadUtterance(f"{name} fails with {one_line(error)}. {self._advice}") from error
            raise

    def _audio_paths(self, row: int) -> list[str]:
        """Return the paths of all the audio files that the dataset reads for this row."""
        entry = self.entry(row)
        if not chats.is_chat(entry):
            return [audio_of(entry)]
        used_turns = chats.turns_of(entry)[: self._max_turns()]
        return [path for turn in used_turns for path in turn.paths]

    def _max_turns(self) -> int | None:
        """Return how many turns of a chat the dataset uses, or None if it has no limit."""
        return getattr(self._dataset, "multiturn_num_max", None)

    def _refuse_too_many_without_audio(self, max_bad_fraction: float) -> None:
        """Raise a UserError if too many of a sample of the chats have no usable audio.

        This finds the problem at start-up, and not in the middle of training.
        """
        rows = np.array(evenly_spaced(len(self), _ROWS_CHECKED_AT_START), int)
        for each in self.filters:
            rows = np.setdiff1d(rows, each.rows)
        reasons = {}
        for row in rows.tolist():
            try:
                self.require_audio(row)
            except BadUtterance as error:
                reasons[row] = str(error)
        if reasons and is_too_many(len(reasons), len(rows), max_bad_fraction):
            examples = (LeftOut(self.location(row), reason) for row, reason in reasons.items())
            raise too_many_error(self.name, f"{len(reasons):,} of {len(rows):,}", examples, max_bad_fraction)

    def _check_text(self, row: int) -> None:
        """Raise BadUtterance if this model cannot use the row's transcript, SenseVoice tags or number of audio files.

        Rows of a chat dataset or of a user's own reader are not checked.
        """
        if not isinstance(self.index, ManifestIndex):
            return
        utterance = self.index[row]
        if not self._accepts_empty and not utterance.text.strip():
            raise BadUtterance("the target is empty, and this model cannot train on that")
        if utterance.chat and len(audio_paths(utterance.chat)) != 1:
            raise BadUtterance("this model trains on a chat only if it names exactly one audio file")
        if self._languages:
            check_sensevoice_tags(self._tokenizer, self._languages.added_to(utterance.fields))

    def _warn_of_unknown_language(self, index: ManifestIndex) -> None:
        """Warn once if a sampled line states a language that SenseVoice has no tag for."""
        if self._languages is None:
            return
        for row in evenly_spaced(len(index), _ROWS_CHECKED_AT_START):
            fields = index[row].fields
            if self._languages.is_unknown(fields):
                problem = f"the model has no tag for the language {language_in(fields)!r}"
                log.warning(f"{index.location(row)}: {problem}, so such lines get FunASR's default, <|zh|>")
                return


def _require_speech(item: Any) -> None:
    """Raise BadUtterance if a loaded chat item has no audio.

    This also covers users' subclasses of chat datasets. A chat item is recognized by `fbank_beg`, which marks where its
    audio goes.
    """
    if isinstance(item, Mapping) and "fbank_beg" in item and len(item.get("speech", ())) == 0:
        raise BadUtterance(f"the chat holds no audio; in the user's message, {chats.HOW_TO_NAME_AUDIO}")


def _dataset_options(parts: ModelParts, training: bool) -> dict[str, Any]:
    """Return the keyword arguments for the dataset class: `dataset_conf`, with our defaults and overrides."""
    defaults = {"batch_size": 1, "batch_type": "example"}
    ours = {"data_split_num": 1, "is_training": training}  # our corpus does the slicing
    return defaults | parts.dataset_conf | ours


def _instantiate(dataset_class: type, path: Path, parts: ModelParts, options: dict[str, Any]) -> Any:
    """Build a FunASR dataset that uses our audio reader and leaves the planned batches unchanged.

    Speed perturbation is turned off for validation. Raise a UserError if the class cannot read the corpus.
    """
    internals.replace_audio_loader(dataset_class, audio.load)
    try:
        with quietly():
            dataset = dataset_class(str(path), frontend=parts.frontend, tokenizer=parts.tokenizer, **options)
    except (ValueError, *fit.MISMATCH_ERRORS) as error:
        message = f"{dataset_class.__name__} cannot read {path}: {one_line(error)}"
        is_usual = dataset_class.__name__ == parts.family.dataset and not parts.family.dataset_settings
        if registry.is_stock(dataset_class) and not is_usual:
            message += f"\n  {fit.dataset_advice(parts.model)}"
        raise UserError(message) from error

    if any(map(registry.is_stock, dataset_class.__mro__)):
        internals.keep_batches_as_planned(dataset)
        perturbs_speed = isinstance(getattr(dataset, "preprocessor_speech", None), audio.SpeedPerturbation)
        if perturbs_speed and not options["is_training"]:
            patching.replace(dataset, "preprocessor_speech", None)
    return dataset
