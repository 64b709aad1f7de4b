"""Whisper's training set under `dataset_conf.pack`: it loads utterances one by one, and packs each batch."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch.nn.utils.rnn import pad_sequence

from ds_train.backends.huggingface.batches import PADDING_LABEL
from ds_train.backends.huggingface.whisper.dataset import TIMESTAMP, WhisperDataset, language_labels
from ds_train.backends.huggingface.whisper.packing import SECONDS_PER_TIMESTAMP, Piece, Segment, Window, fill_windows
from ds_train.backends.huggingface.whisper.prompts import ENGLISH
from ds_train.data.dataset import rows_left
from ds_train.data.seeds import host_seed
from ds_train.speech.audio.activity import is_pause, utterance_bounds
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import FRAMES_PER_SECOND, read_audio
from ds_train.speech.audio.synthetic import background_noise

_SHARE_WITH_TIMESTAMPS = 0.5
_SHARE_WITH_PREVIOUS_TEXT = 0.25
_WINDOWS_OF_SPEECH_PER_SILENCE = 10
_SHARE_OF_DIGITAL_SILENCE = 0.1  # among the windows of silence
_LONGEST_REAL_PAUSE_SECONDS = 10.0
_MOST_PREVIOUS_TEXTS = 6
_TRIES_TO_FIND_A_ROW = 8


class Layout(NamedTuple):
    """What the planner needs to know of the utterances. Each array has one value for each row."""

    frames: np.ndarray
    languages: np.ndarray  # a number for each language; -1 if the utterance needs a window of its own
    pauses: np.ndarray  # frames since the row before, if this one continues that recording, and otherwise -1
    silences: np.ndarray  # 1 if the row adds a window of silence to its batch; such rows lie evenly through the audio

    @classmethod
    def joined(cls, layouts: list["Layout"]) -> "Layout":
        """Return the layout of several datasets, one after the other."""
        return cls(*map(np.concatenate, zip(*layouts, strict=True)))

    def pauses_in(self, rows: np.ndarray) -> np.ndarray:
        """Return the pause before each row of this sequence, or -1 where it does not continue the previous one."""
        return np.where(np.diff(rows, prepend=rows[0]) == 1, self.pauses[rows], -1)


class _Example(NamedTuple):
    """One window as the model takes it."""

    audio: np.ndarray
    labels: list[int]  # those after the start token
    previous_text: list[int]
    no_speech_id: int | None = None  # if set, it is the first label, though the decoder is given the first of `labels`


class PackedWhisperDataset(WhisperDataset):
    """A training set whose batches hold windows of several utterances.

    A batch is packed from the audio as it really is. So any part of a planned batch can be packed, as when a clip is
    unreadable, or the batch is split to fit in memory.
    """

    @cached_property
    def layout(self) -> Layout:
        """The languages and pauses of the rows, and the places of the windows of silence."""
        rows = self._usable_rows
        numbers = {tag: number for number, tag in enumerate([*self._prompts.language_ids, ENGLISH])}
        languages = np.full(len(self), -1, np.int16)
        pauses = np.full(len(self), -1, np.int16)
        previous = None
        for row in rows.tolist():
            utterance = self.index[row]
            if utterance.text.strip():
                languages[row] = numbers.get(self.language_for(language_labels(utterance)) or "", -1)
            if previous and previous[0] == row - 1 and (pause := _pause(previous[1], utterance.clip)) is not None:
                pauses[row] = round(pause * FRAMES_PER_SECOND)
            previous = row, utterance.clip

        silences = np.zeros(len(self), np.int32)
        if self._prompts.no_speech_id is not None:
            frames = _WINDOWS_OF_SPEECH_PER_SILENCE * self._window_seconds * FRAMES_PER_SECOND
            stretches = self.source_len[rows].clip(min=0).cumsum(dtype=np.int64) // frames
            silences[rows[np.unique(stretches, return_index=True)[1]]] = 1
        return Layout(self.source_len, languages, pauses, silences)

    def load(self, row: int) -> Any:
        """Return the row as a `Piece`: its augmented audio, the pause before it, and its timed text."""
        samples = self._samples_within_window(row)
        text = self.text(row)
        segments = self._given_segments(text, len(samples) / self._rate)
        has_own_times = bool(segments)
        if not has_own_times and (tokens := self._prompts.text_ids(self._as_trained(text))):
            segments = [Segment(*utterance_bounds(samples, self._rate), tokens)]
        lead_in, samples = self._augmented(self._lead_in(row, samples), samples)
        return Piece(samples, segments, self.language(row), self, row, lead_in, has_own_times)

    def verify(self, row: int) -> None:
        """Raise BadUtterance if the row's audio is unreadable or too long, or its timestamps do not fit it."""
        self._given_segments(self.text(row), len(self._samples_within_window(row)) / self._rate)

    def collate(self, items: list[Any]) -> Mapping[str, Any]:
        """Pack the utterances into windows, add any window of silence that is due, and return the model's inputs."""
        generator = np.random.default_rng(host_seed())
        windows = fill_windows(items, self._prompts.window_format)
        examples = [window.pieces[0].dataset.example_of(window, generator) for window in windows]
        silences = sum(int(piece.dataset.layout.silences[piece.row]) for piece in items)
        return self._model_inputs(examples + [self._silence(generator) for _ in range(silences)])

    @cached_property
    def _usable_rows(self) -> np.ndarray:
        """The rows that no filter leaves out."""
        return rows_left(len(self), self.filters)

    def _augmented(self, lead_in: np.ndarray | None, samples: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Apply any augmentation to an utterance together with the pause before it, and return the two again."""
        if not self.augmentation:
            return lead_in, samples
        if lead_in is None:
            return None, self.augmentation(samples, self._rate)
        whole = self.augmentation(np.concatenate([lead_in, samples]), self._rate)
        return whole[: len(lead_in)], whole[len(lead_in) :]

    def _given_segments(self, text: str, seconds: float) -> list[Segment]:
        """Return the segments of a target such as `<|0.40|> text<|3.10|>`, or none if it has no timestamps.

        A last start time without text marks speech that is cut off, and gives a segment without tokens. Raise
        BadUtterance if the times do not rise, or lie outside the audio.
        """
        parts = TIMESTAMP.split(text)
        if len(parts) == 1:
            return []
        times = [0.0, *map(float, parts[1::2]), seconds]
        segments = []
        for start, end, words in zip(times, times[1:], parts[::2], strict=False):
            if start > end + SECONDS_PER_TIMESTAMP:
                raise BadUtterance(f"the timestamps in its text must rise, and end within its {seconds:.2f} s of audio")
            if tokens := self._prompts.text_ids(words):
                segments.append(Segment(min(start, end, seconds), min(end, seconds), tokens))
        texts = [words.strip() for words in parts[::2]]
        ends_with_two_times = len(texts) >= 3 and texts[-3] and not any(texts[-2:])
        if ends_with_two_times and segments:
            segments.append(Segment(min(times[-2], seconds), seconds, []))
        return segments

    def _lead_in(self, row: int, samples: np.ndarray) -> np.ndarray | None:
        """Return the audio between the previous row and this one, if they share a recording and it has no speech."""
        if self.layout.pauses[row] < 0:
            return None
        clip, start = self.clip(row), self.clip(row - 1).end
        assert start is not None
        if clip.start - start < SECONDS_PER_TIMESTAMP:
            return samples[:0]
        with suppress(BadUtterance):
            pause = read_audio(structs.replace(clip, start=start, end=clip.start), self._rate, min_seconds=0)
            if is_pause(pause, samples, self._rate):
                return pause
        return None

    def example_of(self, window: Window, generator: np.random.Generator) -> _Example:
        """Choose at random how to label a window, and return its audio, its labels and any previous text."""
        first = window.pieces[0]
        window.spread_out(generator)
        is_timed = generator.random() < _SHARE_WITH_TIMESTAMPS or any(each.has_own_times for each in window.pieces)
        is_timed &= window.can_have_timestamps
        if is_timed and first.language and not window.is_closed:
            self._add_cut_off_utterance(window, generator)
        labels = [*self._prompts.language_and_task(first.language), *window.labels(with_timestamps=is_timed)]
        if not first.segments and first.language:  # the user's own noise teaches both "no speech" and an empty text
            return _Example(window.audio(), labels, [], self._prompts.no_speech_id)

        previous: list[int] = []
        if generator.random() < _SHARE_WITH_PREVIOUS_TEXT and first.language and self._prompts.previous_text_id:
            limit = self._prompts.max_labels
            room = min(limit // 2 - 1, limit - len(labels) - 1)
            previous = self._previous_text(window, generator)[-room:] if room > 0 else []
        return _Example(window.audio(), labels, previous)

    def _add_cut_off_utterance(self, window: Window, generator: np.random.Generator) -> None:
        """End a nearly full window in the middle of an utterance, as most windows of a long recording end.

        That is the recording's next utterance if there is one, and otherwise a random one of the same language.
        """
        last = window.pieces[-1]
        rows = self._random_rows(last.language, generator)
        if last.dataset is self and last.row + 1 < len(self) and self.layout.pauses[last.row + 1] >= 0:
            rows.insert(0, last.row + 1)
        frames_left = (window.format.samples - window.length) / self._rate * FRAMES_PER_SECOND
        for row in rows:
            with suppress(BadUtterance):
                if self.source_len[row] > frames_left and window.end_with(self.load(row)):
                    return

    def _previous_text(self, window: Window, generator: np.random.Generator) -> list[int]:
        """Return the tokens of what was said before a window: really, if that is known, or else in other rows."""
        first = window.pieces[0]
        count = generator.integers(1, _MOST_PREVIOUS_TEXTS + 1)
        if first.lead_in is None:
            own_texts = {piece.dataset.text(piece.row) for piece in window.pieces}
            rows = [row for row in self._random_rows(first.language, generator) if self.text(row) not in own_texts]
        else:
            rows = [first.row - 1]
            while len(rows) < count and self._continues_recording(rows[0]):
                rows.insert(0, rows[0] - 1)
        return [token for row in rows[:count] for token in self._prompts.text_ids(self._as_trained(self.text(row)))]

    def _continues_recording(self, row: int) -> bool:
        """Return whether only a pause lies between the previous row and this one."""
        with suppress(BadUtterance):
            return self.layout.pauses[row] >= 0 and self._lead_in(row, self.samples(row)) is not None
        return False

    def _random_rows(self, language: str | None, generator: np.random.Generator) -> list[int]:
        """Return a few random usable rows in this language."""
        rows = generator.choice(self._usable_rows, _TRIES_TO_FIND_A_ROW).tolist()
        return [row for row in rows if self.language(row) == language]

    def _silence(self, generator: np.random.Generator) -> _Example:
        """Return a window of silence or noise, labelled as having no speech."""
        window, no_speech_id = self._prompts.window_format, self._prompts.no_speech_id
        assert no_speech_id is not None
        audio = np.zeros(window.samples, np.float32)
        if generator.random() >= _SHARE_OF_DIGITAL_SILENCE:
            # About half of the noises are under a third of a window long, and one in six fills it.
            length = min(window.samples, int(window.samples * 2 ** generator.uniform(-3.5, 0.7)))
            audio[:length] = background_noise(length, self._rate, generator)
        return _Example(audio, [no_speech_id, window.end_id], previous_text=[])

    def _model_inputs(self, examples: list[_Example]) -> dict[str, torch.Tensor]:
        """Return the windows' features, decoder inputs and labels. The previous text carries no loss."""
        prompts = self._prompts
        inputs, labels = [], []
        for example in examples:
            context = [prompts.previous_text_id, *example.previous_text] if example.previous_text else []
            tokens = torch.tensor([*context, prompts.start_id, *example.labels])
            inputs.append(tokens[:-1])
            labels.append(tokens[1:].clone())
            labels[-1][: len(example.previous_text)] = PADDING_LABEL
            if example.no_speech_id is not None:
                labels[-1][0] = example.no_speech_id
        audio = [example.audio for example in examples]
        features = prompts.feature_extractor(audio, sampling_rate=self._rate, return_tensors="pt").input_features
        return {
            "input_features": features,
            "decoder_input_ids": pad_sequence(inputs, batch_first=True, padding_value=prompts.window_format.end_id),
            "labels": pad_sequence(labels, batch_first=True, padding_value=PADDING_LABEL),
        }


def _pause(earlier: Clip, later: Clip) -> float | None:
    """Return the seconds between two spans of one recording, or None unless the second follows the first closely."""
    if earlier.end is None or structs.replace(earlier, start=later.start, end=later.end) != later:
        return None
    pause = later.start - earlier.end
    return max(pause, 0.0) if -SECONDS_PER_TIMESTAMP < pause <= _LONGEST_REAL_PAUSE_SECONDS else None
