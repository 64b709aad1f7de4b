"""Loads utterances for Whisper: features padded to its whole window, and labels that start with the prompt."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ds_train.backends.huggingface.batches import PADDING_LABEL
from ds_train.backends.huggingface.whisper.generation import TrainingText
from ds_train.backends.huggingface.whisper.prompts import ENGLISH, Prompts
from ds_train.config.settings import DataSettings
from ds_train.data.dataset import Filter, rows_left
from ds_train.data.filters import length_filters
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import count_frames
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions, Utterance
from ds_train.speech.dataset import SpeechDataset, read_only_clip

TIMESTAMP = re.compile(r"<\|(\d{1,2}\.\d+)\|>")

LanguageLabels = tuple[str, ...]  # the values of a line's language fields; usually there is one, or none

_LABELS_BESIDE_THE_TEXT = 5  # the prompt, the leading space and the end token


class WhisperDataset(SpeechDataset):
    """A corpus in any format, for Whisper. Utterances that are too long are left out, never truncated."""

    index: ManifestIndex

    def __init__(
        self,
        path: Path,
        prompts: Prompts,
        settings: DataSettings,
        default_language: str | None,
        *,
        is_only_decoded: bool = False,
        training_text: TrainingText | None = None,
        rows: np.ndarray | None = None,
    ) -> None:
        """Open a corpus, or only these `rows` of it.

        `default_language` is the tag for lines that state no language, or one that the model does not know. With
        `is_only_decoded`, audio and text may have any length. A training set adds its usable lines to `training_text`.
        """
        self._prompts = prompts
        self._rate = prompts.feature_extractor.sampling_rate
        self._window_seconds = prompts.feature_extractor.chunk_length
        self._default_language = default_language
        self._reads_timestamps = settings.pack  # without packing they are ordinary text
        self._tags: dict[LanguageLabels, str | None] = {}
        self.label_counts: Counter[LanguageLabels] = Counter()  # of its usable utterances

        index = ManifestIndex(path, ReadOptions.of(settings, self._rate), rows)
        check_sample(index, settings.max_bad_fraction)
        super().__init__(index, length_filters(settings, index.source_len, index.target_len))
        self.filters += self._scan(is_only_decoded, training_text)

    @property
    def lacks_language(self) -> int:
        """The number of usable utterances whose language the model has to guess."""
        return self.label_counts[()] if self.language_for(()) is None else 0

    def unknown_labels(self) -> Counter[str]:
        """Return, for each stated language that the model does not know, the number of usable utterances."""
        counts: Counter[str] = Counter()
        for labels, count in self.label_counts.items():
            if labels and self._prompts.tag_of(labels) is None:
                counts[labels[0]] += count
        return counts

    def language_for(self, labels: LanguageLabels) -> str | None:
        """Return the language tag for a line that states these languages, or None if the model must detect it.

        A missing or unknown language gets the default. Raise BadUtterance for an unknown one if there is no default.
        """
        if labels not in self._tags:
            self._tags[labels] = self._prompts.tag_of(labels) or self._default_language
        tag = self._tags[labels]
        if labels and tag is None:
            raise BadUtterance(
                f"the model does not know the language {labels[0][:40]!r}; set `language` to one that stands in for it"
            )
        return tag if self._prompts.is_multilingual else ENGLISH

    def text(self, row: int) -> str:
        """Return the row's transcript."""
        return self.index[row].text

    def clip(self, row: int) -> Clip:
        """Return the file and the span of the row's audio."""
        return self.index.clip(row)

    def language(self, row: int) -> str | None:
        """Return the row's language tag, or None if the model must detect the language."""
        return self.language_for(language_labels(self.index[row]))

    def samples(self, row: int) -> np.ndarray:
        """Read the row's audio at the model's sample rate."""
        return read_only_clip(self.index, row, self._rate)

    def load(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the row's log-mel features, after any augmentation, and its label ids."""
        samples = self._samples_within_window(row)
        if self.augmentation:
            samples = self.augmentation(samples, self._rate)
        return self._features_and_labels(row, samples)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Stack the utterances' features and pad their labels, to make one batch."""
        features, labels = zip(*items, strict=True)
        padded_labels = pad_sequence(list(labels), batch_first=True, padding_value=PADDING_LABEL)
        return {"input_features": torch.stack(features), "labels": padded_labels}

    def verify(self, row: int) -> None:
        """Read the row's audio, and raise BadUtterance if it is unreadable or too long."""
        self._samples_within_window(row)

    def _samples_within_window(self, row: int) -> np.ndarray:
        """Read the row's audio, and raise BadUtterance if it is longer than Whisper's window.

        The length in the manifest may be too small, so the real length is checked.
        """
        samples = self.samples(row)
        seconds = len(samples) / self._rate
        if seconds > self._window_seconds:
            raise BadUtterance(f"{self._too_long_reason} ({seconds:.3f} s): {self.clip(row).name}")
        return samples

    @property
    def _too_long_reason(self) -> str:
        """The reason to report for a clip that is too long."""
        return f"over Whisper's window of {self._window_seconds:g} s"

    def _scan(self, is_only_decoded: bool, training_text: TrainingText | None) -> list[Filter]:
        """Return one `Filter` (a reason and the rows to leave out) for each reason that makes lines unusable.

        A line is unusable if it is too long, or if its language is unknown and there is no default. The same pass
        counts the stated languages, and adds the usable lines to `training_text`. A corpus that is only decoded gets no
        filters, unless none of its lines is usable.
        """
        rows_by_reason = defaultdict(list)
        for row in rows_left(len(self), self.filters).tolist():
            utterance = self.index[row]
            labels = language_labels(utterance)
            text = self._as_trained(utterance.text)
            try:
                language = self.language_for(labels)
                if not is_only_decoded:
                    self._require_fit(row, text, language)
            except BadUtterance as error:
                rows_by_reason[str(error)].append(row)
                continue
            self.label_counts[labels] += 1
            if training_text:
                training_text.languages.add(language)
                training_text.tokens.add(text)
        if is_only_decoded and self.label_counts:  # `evaluate` counts the lines that it could not decode
            return []
        return [Filter(reason, np.array(rows)) for reason, rows in rows_by_reason.items()]

    def _as_trained(self, text: str) -> str:
        """Return the part of a target that is encoded as text. Under packing, that leaves out its timestamps."""
        if not self._reads_timestamps:
            return text
        return " ".join(filter(None, map(str.strip, TIMESTAMP.split(text)[::2])))

    def _require_fit(self, row: int, text: str, language: str | None) -> None:
        """Raise BadUtterance if the row's audio exceeds Whisper's window, or its text the decoder's limit."""
        if self.source_len[row] > count_frames(self._window_seconds):
            raise BadUtterance(self._too_long_reason)
        if not self._labels_fit(text, language):
            raise BadUtterance(f"over the decoder's limit of {self._prompts.max_labels} tokens")

    def _labels_fit(self, text: str, language: str | None) -> bool:
        """Return whether the text's labels are within the decoder's limit."""
        limit = self._prompts.max_labels
        # A token is at least a byte, so few texts have to be encoded here.
        is_short = len(text.encode(errors="replace")) + _LABELS_BESIDE_THE_TEXT <= limit
        return is_short or len(self._prompts.labels(text, language)) <= limit

    def _features_and_labels(self, row: int, samples: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the log-mel features of the samples, and the row's label ids."""
        features = self._prompts.feature_extractor(samples, sampling_rate=self._rate, return_tensors="pt")
        labels = self._prompts.labels(self._as_trained(self.text(row)), self.language(row))
        return features.input_features[0], torch.tensor(labels)


class DecodedDataset(WhisperDataset):
    """A validation set that is decoded. An utterance that is too long for the loss stays in it, without labels."""

    def load(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the row's log-mel features and label ids, or placeholders if its audio or its text is too long."""
        samples = self.samples(row)
        extractor = self._prompts.feature_extractor
        if len(samples) > extractor.n_samples or not self._labels_fit(
            self._as_trained(self.text(row)), self.language(row)
        ):
            return torch.zeros(extractor.feature_size, extractor.nb_max_frames), torch.tensor([PADDING_LABEL])
        return self._features_and_labels(row, samples)

    def verify(self, row: int) -> None:
        """Read the row's audio, and raise BadUtterance if it is unreadable."""
        self.samples(row)

    def _require_fit(self, row: int, text: str, language: str | None) -> None:
        """Accept audio and text of any length."""


def language_labels(utterance: Utterance) -> LanguageLabels:
    """Return the languages that an utterance's fields state, as they are written there."""
    return tuple(languages.all_stated_in(utterance.fields))
