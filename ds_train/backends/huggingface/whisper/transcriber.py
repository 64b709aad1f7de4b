"""Decodes with transformers' `generate`, as a user of the tuned model would."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ds_train.backends.huggingface.whisper import loss
from ds_train.backends.huggingface.whisper.dataset import WhisperDataset
from ds_train.backends.huggingface.whisper.encoder_cache import encoding_once
from ds_train.backends.huggingface.whisper.generation import CHANGES_KEY, Generation, prompt_length
from ds_train.backends.huggingface.whisper.prompts import ENGLISH, Prompts
from ds_train.config.inheriting import without_keys
from ds_train.data.corpus import Corpus
from ds_train.model import meta_device
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.audio.cues import Cue
from ds_train.speech.scoring import no_speech
from ds_train.speech.scoring.decoding import NO_HINTS, Hints
from ds_train.task import ModelOutput

# Language labels that count as standard, besides Whisper's own codes and names. Runs store `decoding_choices`,
# which leaves standard labels out, so this list must not change.
_OTHER_STANDARD_LABELS = ("cmn", "eng", "yue", "cantonese", "zh-hk")
_SKIPPING_SILENCE: dict[str, Any] = {
    "no_speech_threshold": no_speech.PROBABILITY,
    "logprob_threshold": no_speech.LOG_PROBABILITY,
    "temperature": 0.0,  # transformers applies the rule only if it is told this
}
_TOKENS_IN_A_LOOP = 60


class WhisperTranscriber:
    """A `TorchTranscriber`. A clip that is longer than the window is decoded whole, window after window."""

    def __init__(
        self, model: Any, prompts: Prompts, decoding: Generation, device: torch.device, batch_size: int
    ) -> None:
        """Wrap a model for decoding.

        `decoding` holds the settings that the model's users get, including the default language.
        """
        self.device = device
        self.batch_size = batch_size
        self.rate: int = prompts.feature_extractor.sampling_rate
        self.window_samples: int = prompts.feature_extractor.n_samples
        self.has_timestamps = prompts.window_format.has_timestamps
        self.changed_settings: list[str] = decoding[CHANGES_KEY]  # how tuning changed the base model's
        self._model = model
        self._prompts = prompts
        self._decoding = decoding

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy the weights into the model, and prepare it for decoding.

        A run's initial weights are decoded with the base model's settings, so that their score is fair.
        """
        settings = self._prompts.generation if are_initial else self._decoding
        self._model.generation_config = GenerationConfig(**without_keys(settings, ["language", "task"]))
        meta_device.fill(self._model, weights, self.device)
        self._model.to(self.device)
        self._model.eval()

    def unload(self) -> None:
        """Free the memory of the model's weights."""
        meta_device.drop_weights(self._model)

    def cache_bytes(self) -> int:
        """Return the size of the decoder's keys and values for one window, if its text takes every position."""
        config = self._model.config
        beams = max(each.get("num_beams") or 1 for each in (self._decoding, self._prompts.generation))
        positions = config.max_source_positions + config.max_target_positions
        return 2 * beams * config.decoder_layers * positions * config.d_model * self._model.dtype.itemsize

    def decoding_choices(self, corpus: Corpus) -> str:
        """Return a string that lists the decoding settings that tuning changed, and the languages that are inferred."""
        languages = {choice for dataset in corpus.datasets for choice in self._language_choices(dataset)}
        return "; ".join([*self.changed_settings, *sorted(languages)])

    def transcribe(
        self, corpus: Corpus[WhisperDataset], ids: Sequence[int], on_progress: Callable[[float], None] = lambda _: None
    ) -> dict[int, str]:
        """Return the hypothesis for each utterance id. Utterances that cannot be read are left out.

        `on_progress` is called before each window of a long recording.
        """
        by_language: dict[str | None, dict[int, np.ndarray]] = defaultdict(dict)
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            with suppress(BadUtterance):
                by_language[dataset.language(row)][item_id] = dataset.samples(row)
        texts: dict[int, str] = {}
        for language, clips in by_language.items():
            texts |= self._transcribe(clips, language, on_progress)
        return texts

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return one hypothesis for each array of samples. Windows of noise give no text."""
        tag = self._tag_of(hints.language)
        processors: list[Any] = [partial(_without_tokens, self._ids_of_digits)] if hints.spells_numbers else []
        if hints.ends_loops:
            processors.append(partial(_end_loops, self._model.config.eos_token_id))
        options: dict[str, Any] = {"logits_processor": processors} if processors else {}
        brief = {number: samples for number, samples in enumerate(clips) if self._is_brief(samples)}
        others = {number: samples for number, samples in enumerate(clips) if number not in brief}
        texts = self._transcribe(brief, tag, **options)
        texts |= self._transcribe(others, tag, **options, **_SKIPPING_SILENCE)
        return [texts[number] for number in range(len(clips))]

    def transcribe_with_times(self, samples: np.ndarray, on_progress: Callable[[float], None]) -> list[Cue]:
        """Return the segments between Whisper's timestamps, in the default language. Windows of noise give none."""
        options = {"return_segments": True} | ({} if self._is_brief(samples) else _SKIPPING_SILENCE)
        (segments,) = self._generate_long_form(samples, self._default_language, on_progress, **options)["segments"]
        decode = partial(self._prompts.tokenizer.decode, skip_special_tokens=True)
        return [Cue(float(each["start"]), float(each["end"]), decode(each["tokens"])) for each in segments]

    def transcribe_long_form(
        self, samples: np.ndarray, language: str | None, on_progress: Callable[[float], None], **options: Any
    ) -> str:
        """Decode a recording window after window, and return its text. `options` go to `generate`."""
        (text,) = self._texts(self._generate_long_form(samples, language, on_progress, **options))
        return text

    @torch.no_grad()
    def score(
        self, features: torch.Tensor, labels: torch.Tensor, language: str | None, *, decodes: bool
    ) -> tuple[ModelOutput, list[str]]:
        """Return the loss of a batch of windows in one language and, with `decodes`, their hypotheses."""
        model = self._model
        features, labels = features.to(self.device), labels.to(self.device)
        detects_language = language is None
        with encoding_once(model):
            output = ModelOutput.parse(loss.with_loss(model, self._prompts, detects_language, model, features, labels))
            return output, self._decode_windows(features, language) if decodes else []

    @torch.no_grad()
    def evidence_for(self, clips: Sequence[np.ndarray], texts: Sequence[str], language: str = "") -> list[float]:
        """Return how much more likely each text is after its clip than after silence, in nats for each token."""
        encode = self._model.get_encoder()
        silence = encode(self._features([np.zeros(self.rate, np.float32)]))
        evidence = []
        for samples, text in zip(clips, texts, strict=True):
            heard = encode(self._features([samples[: self.window_samples]]))
            tag = self._prompts.tag_of([self._tag_of(language) or self._detect_language(heard)])
            # Whisper seldom writes in capitals, and would split such words into single letters.
            labels = self._prompts.labels(text.lower() if text.isupper() else text, tag)[: self._prompts.max_labels]
            gains = self._log_probabilities(heard, labels) - self._log_probabilities(silence, labels)
            evidence.append(float(gains[prompt_length(self._prompts.generation) - 1 : -1].mean().nan_to_num()))
        return evidence

    @torch.no_grad()
    def no_speech_probabilities(self, clips: list[np.ndarray]) -> list[float]:
        """Return the probability that the model gives "no speech" for each short clip, or [] if it lacks that token."""
        if self._prompts.no_speech_id is None:
            return []
        start = torch.full((len(clips), 1), self._prompts.start_id, device=self.device)
        logits = self._model(self._features(clips), decoder_input_ids=start).logits[:, 0]
        return logits.softmax(-1)[:, self._prompts.no_speech_id].tolist()

    @property
    def _default_language(self) -> str | None:
        """The language of audio that is not in a corpus, or None if the model must detect it."""
        return self._decoding.get("language") or self._prompts.language

    @cached_property
    def _ids_of_digits(self) -> torch.Tensor:
        """The ids of the text tokens that have a digit."""
        vocabulary = self._prompts.tokenizer.get_vocab().items()
        end_id = self._model.config.eos_token_id  # the special tokens start here
        ids = [number for token, number in vocabulary if number < end_id and re.search("[0-9]", token)]
        return torch.tensor(ids, dtype=torch.long, device=self.device)

    def _tag_of(self, language: str) -> str | None:
        """Return the tag of a language in any spelling. An empty or unknown one gives the default."""
        return self._prompts.tag_of([language] if language else []) or self._default_language

    def _detect_language(self, encoded: Any) -> str:
        """Return the tag of the language that the model hears in one encoded window."""
        if not self._prompts.is_multilingual:
            return ENGLISH
        return self._prompts.tokenizer.decode(self._model.detect_language(encoder_outputs=encoded))

    def _log_probabilities(self, encoded: Any, labels: list[int]) -> torch.Tensor:
        """Return the log-probability of each label, given one encoded window and the labels before it."""
        tokens = torch.tensor([self._prompts.start_id, *labels], device=self.device)
        logits = self._model(encoder_outputs=encoded, decoder_input_ids=tokens[None, :-1], use_cache=False).logits[0]
        return -torch.nn.functional.cross_entropy(logits.float(), tokens[1:], reduction="none")

    def _is_brief(self, samples: np.ndarray) -> bool:
        return no_speech.is_spared(samples, self.rate, self.window_samples)

    def _language_choices(self, dataset: WhisperDataset) -> Iterator[str]:
        """Yield a description of how each non-standard or missing language label of the dataset is interpreted."""
        prompts = self._prompts
        has_no_default = prompts.is_multilingual and prompts.language is None
        for labels in dataset.label_counts:
            tag = dataset.language_for(labels)
            if labels and not (prompts.tag_of(labels[:1]) and _is_standard_label(labels[0], tag)):
                yield f"{labels[0]} is {tag}"
            elif not labels and has_no_default and (tag or "language" in prompts.generation):
                yield f"lines without a language are {tag or 'detected'}"

    def _transcribe(
        self,
        clips: dict[int, np.ndarray],
        language: str | None,
        on_progress: Callable[[float], None] = lambda _: None,
        **options: Any,
    ) -> dict[int, str]:
        """Transcribe clips of one language, and return the texts by clip id. `options` go to `generate`.

        Short clips are decoded as one batch, and clips longer than the window one at a time.
        """
        texts = {}
        short = {}
        for number, samples in clips.items():
            if len(samples) > self.window_samples:
                texts[number] = self.transcribe_long_form(samples, language, on_progress, **options)
            else:
                short[number] = samples
        if short:
            with encoding_once(self._model):
                decoded = self._decode_windows(self._features(list(short.values())), language, **options)
            texts.update(zip(short, decoded, strict=True))
        return texts

    def _decode_windows(self, features: torch.Tensor, language: str | None, **options: Any) -> list[str]:
        """Decode a batch of single windows without timestamps, and return one text for each."""
        if self._prompts.added_ids - set(self._model.generation_config.suppress_tokens or ()):
            # Two added tokens in a row would be read as the timestamps that end a segment, and cut the text.
            options["force_unique_generate_call"] = True
        return self._texts(self._generate(features, language, return_timestamps=False, **options))

    def _generate_long_form(
        self, samples: np.ndarray, language: str | None, on_progress: Callable[[float], None], **options: Any
    ) -> Any:
        """Run `generate` with timestamps over a whole recording. Before each window, report the seconds done."""
        seconds_per_frame = self._prompts.feature_extractor.hop_length / self.rate

        def report(frames_done_and_in_all: torch.Tensor) -> None:
            on_progress(int(frames_done_and_in_all[0, 0]) * seconds_per_frame)

        features = self._features([samples])
        with encoding_once(self._model):
            return self._generate(features, language, return_timestamps=True, monitor_progress=report, **options)

    def _generate(self, features: torch.Tensor, language: str | None, **options: Any) -> Any:
        """Run `generate` on these features, with the language and the task in the prompt."""
        if self._prompts.is_multilingual:
            options |= {"language": language, "task": self._decoding["task"]}
        # Whisper ignores the mask unless long recordings share a batch, but `generate` warns if there is none.
        mask = torch.ones_like(features[:, 0], dtype=torch.long)
        return self._model.generate(input_features=features, attention_mask=mask, **options)

    def _features(self, clips: list[np.ndarray]) -> torch.Tensor:
        """Return the clips' log-mel features on the device, padded to at least one window."""
        padding = "longest" if max(map(len, clips)) > self.window_samples else "max_length"
        extract = partial(self._prompts.feature_extractor, sampling_rate=self.rate, return_tensors="pt")
        return extract(clips, truncation=False, padding=padding).input_features.to(self.device)

    def _texts(self, tokens: torch.Tensor) -> list[str]:
        """Return the text of each row of token ids, without special tokens."""
        rows = tokens.long().tolist()  # `generate` returns floats if it has skipped all of a clip
        return [self._prompts.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]


def _without_tokens(ids: torch.Tensor, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Return the scores for the next token, with these tokens ruled out."""
    return scores.index_fill(1, ids, -torch.inf)


def _end_loops(end_id: int, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Return the scores for the next token, in which a row that keeps repeating a few tokens can only end."""
    if tokens.shape[1] < _TOKENS_IN_A_LOOP:
        return scores
    last = tokens[:, -_TOKENS_IN_A_LOOP:]
    repeats = [(last[:, period:] == last[:, :-period]).all(dim=1) for period in range(1, _TOKENS_IN_A_LOOP // 3)]
    only_the_end = torch.full_like(scores, -torch.inf)
    only_the_end[:, end_id] = 0
    return torch.where(torch.stack(repeats).any(dim=0)[:, None], only_the_end, scores)


def _is_standard_label(label: str, tag: str | None) -> bool:
    """Return whether the label is Whisper's own code or name for the tag, perhaps with a region after it."""
    name = label.strip("<|> ").lower().replace("_", "-")
    return name in _OTHER_STANDARD_LABELS or tag in (
        f"<|{TO_LANGUAGE_CODE.get(name)}|>",
        f"<|{re.split('[- ]', name)[0]}|>",
    )
