"""Utterances as Whisper takes them: features of its whole window, and labels that start with the prompt."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ds_train.backends.huggingface.generation import Taught
from ds_train.backends.huggingface.prompts import ENGLISH, Prompts
from ds_train.config.settings import DataSettings
from ds_train.data.dataset import Filter
from ds_train.data.filters import length_filters
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import count_frames, read_audio
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.formats.chats import audio_paths
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions, Utterance
from ds_train.speech.dataset import SpeechDataset

PADDING_LABEL = -100

Labels = tuple[str, ...]  # what a line's language fields say, usually one thing or nothing

_LABELS_BESIDE_THE_TEXT = 5  # the prompt, the space and the end


class WhisperDataset(SpeechDataset):
    """Any corpus, for Whisper. What does not fit the model is left out, and is never cut."""

    index: ManifestIndex

    def __init__(
        self,
        path: Path,
        prompts: Prompts,
        settings: DataSettings,
        default_language: str | None,
        *,
        is_only_decoded: bool = False,
        taught: Taught | None = None,
    ) -> None:
        """Open a corpus. Decoding takes audio and text of any length.

        `default_language` is the tag for lines that state no language, or one that the model does not know.
        A training set adds its usable lines to `taught`.
        """
        self._prompts = prompts
        self._rate = prompts.feature_extractor.sampling_rate
        self._window_seconds = prompts.feature_extractor.chunk_length
        self._default_language = default_language
        self._tags: dict[Labels, str | None] = {}
        self.label_counts: Counter[Labels] = Counter()  # of its usable utterances

        index = ManifestIndex(path, ReadOptions.of(settings, self._rate))
        check_sample(index, settings.max_bad_fraction)
        super().__init__(index, length_filters(settings, index.source_len, index.target_len))
        self.filters += self._scan(is_only_decoded, taught)

    @property
    def lacks_language(self) -> int:
        """The number of usable utterances whose language the model has to guess."""
        return self.label_counts[()] if self.language_for(()) is None else 0

    def unknown_labels(self) -> Counter[str]:
        """Count the usable utterances by each label for which the default language stands in."""
        counts: Counter[str] = Counter()
        for labels, count in self.label_counts.items():
            if labels and self._prompts.tag_of(labels) is None:
                counts[labels[0]] += count
        return counts

    def language_for(self, labels: Labels) -> str | None:
        """Return the tag for a line with these labels, or None if the model has to guess."""
        if labels not in self._tags:
            self._tags[labels] = self._prompts.tag_of(labels) or self._default_language
        tag = self._tags[labels]
        if labels and tag is None:
            raise BadUtterance(
                f"the model does not know the language {labels[0][:40]!r}; set `language` to one that stands in for it"
            )
        return tag if self._prompts.is_multilingual else ENGLISH

    def text(self, row: int) -> str:
        return self.index[row].text

    def clip(self, row: int) -> Clip:
        return self.index.clip(row)

    def language(self, row: int) -> str | None:
        return self.language_for(_labels_of(self.index[row]))

    def samples(self, row: int) -> np.ndarray:
        chat = self.index[row].chat
        if chat and len(audio_paths(chat)) != 1:
            raise BadUtterance("this model takes a chat only if it names exactly one audio file")
        return read_audio(self.clip(row), self._rate)

    def load(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        samples = self._samples_within_window(row)
        if self.augmentation:
            samples = self.augmentation(samples, self._rate)
        features = self._prompts.feature_extractor(samples, sampling_rate=self._rate, return_tensors="pt")
        labels = self._prompts.labels(self.text(row), self.language(row))
        return features.input_features[0], torch.tensor(labels)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        features, labels = zip(*items, strict=True)
        padded_labels = pad_sequence(list(labels), batch_first=True, padding_value=PADDING_LABEL)
        return {"input_features": torch.stack(features), "labels": padded_labels}

    def verify(self, row: int) -> None:
        self._samples_within_window(row)

    def _samples_within_window(self, row: int) -> np.ndarray:
        """The manifest may have understated the length."""
        samples = self.samples(row)
        seconds = len(samples) / self._rate
        if seconds > self._window_seconds:
            raise BadUtterance(f"{self._over_the_window} ({seconds:.3f} s): {self.clip(row).name}")
        return samples

    @property
    def _over_the_window(self) -> str:
        return f"over Whisper's window of {self._window_seconds:g} s"

    def _scan(self, is_only_decoded: bool, taught: Taught | None) -> list[Filter]:
        """Read each usable line once, to count its language and to find the lines that do not fit the model."""
        is_usable = np.ones(len(self), bool)
        for each in self.filters:
            is_usable[each.rows] = False
        rows_by_reason = defaultdict(list)
        for row in np.flatnonzero(is_usable).tolist():
            utterance = self.index[row]
            labels = _labels_of(utterance)
            try:
                language = self.language_for(labels)
                if not is_only_decoded:
                    self._require_fit(row, utterance.text, language)
            except BadUtterance as error:
                rows_by_reason[str(error)].append(row)
                continue
            self.label_counts[labels] += 1
            if taught:
                taught.languages.add(language)
                taught.tokens.add(utterance.text)
        if is_only_decoded and self.label_counts:  # `evaluate` counts the lines that it could not decode
            return []
        return [Filter(reason, np.array(rows)) for reason, rows in rows_by_reason.items()]

    def _require_fit(self, row: int, text: str, language: str | None) -> None:
        if self.source_len[row] > count_frames(self._window_seconds):
            raise BadUtterance(self._over_the_window)
        limit = self._prompts.max_labels
        # A token is at least a byte, so few texts have to be encoded here.
        may_be_too_long = len(text.encode(errors="replace")) + _LABELS_BESIDE_THE_TEXT > limit
        if may_be_too_long and len(self._prompts.labels(text, language)) > limit:
            raise BadUtterance(f"over the decoder's limit of {limit} tokens")


def _labels_of(utterance: Utterance) -> Labels:
    return tuple(languages.all_stated_in(utterance.fields))
