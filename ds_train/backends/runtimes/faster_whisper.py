"""Runs Whisper in faster-whisper, with the greedy search and the suppressed tokens of its model in torch."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ds_train.backends.runtimes.base import FASTER_WHISPER, Runtime
from ds_train.metrics.stats import WER
from ds_train.speech.audio.cues import Cue
from ds_train.speech.corpus import languages
from ds_train.speech.scoring import no_speech
from ds_train.speech.scoring.decoding import NO_HINTS, Hints
from ds_train.utils.errors import UserError
from ds_train.utils.log import warn_once
from ds_train.utils.text import read_text

CONFIG = "config.json"
FEATURES = "preprocessor_config.json"
TOKENIZER = "tokenizer.json"
WINDOW_SECONDS = 30
AS_IN_TORCH: dict[str, Any] = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

_SKIPPING_SILENCE = {"no_speech_threshold": no_speech.PROBABILITY, "log_prob_threshold": no_speech.LOG_PROBABILITY}


class FasterWhisper(Runtime):
    """An export of `--format ct2`. It is also a `TimedTranscriber`."""

    program = FASTER_WHISPER
    weight_file = "model.bin"
    primary_metric = WER.name

    @property
    def window_samples(self) -> int:
        """The length of the longest clip that is decoded without timestamps."""
        return WINDOW_SECONDS * self.rate

    def needed_files(self) -> Sequence[str]:
        """Return the names of the settings, the tokenizer and the vocabulary."""
        return [CONFIG, FEATURES, TOKENIZER, "vocabulary.json"]

    def build(self) -> Any:
        """Return a `WhisperModel`. Raise a UserError if it does not know the default language."""
        from faster_whisper import WhisperModel

        precision = self.description.precision
        self.model = WhisperModel(str(self.folder), device="cpu", compute_type=precision, cpu_threads=self.threads)
        self._suppressed: list[int] = json.loads(read_text(self.folder / CONFIG))["suppress_ids"]
        language = str(self.defaults.get("language") or "auto")
        self._default_language = self._code_of(language)
        if self._default_language is None and language.lower() != "auto":
            raise UserError(f"language={language} is not known to this model. Give a code or a name, such as en.")
        return self.model

    def decode(self, samples: np.ndarray, language: str = "", use_itn: bool | None = None) -> str:
        """Return the text of one clip, and skip none of it."""
        return self._text(samples, language, skips_silence=False)

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return one hypothesis for each array of samples. Windows of noise give no text."""
        with self._reporting_failure("decode with"):
            return [self._text(samples, hints.language, skips_silence=True) for samples in clips]

    def transcribe_with_times(self, samples: np.ndarray, on_progress: Callable[[float], None]) -> list[Cue]:
        """Return the segments between Whisper's timestamps, in the default language. Windows of noise give none."""
        cues = []
        with self._reporting_failure("decode with"):
            for segment in self._segments(samples, "", skips_silence=True, is_timed=True):
                cues.append(Cue(segment.start, segment.end, segment.text))
                on_progress(segment.end)
        return cues

    def _text(self, samples: np.ndarray, language: str, *, skips_silence: bool) -> str:
        """Return a clip's text. Only a clip that is longer than the window is decoded with timestamps."""
        is_timed = len(samples) > self.window_samples
        segments = self._segments(samples, language, skips_silence=skips_silence, is_timed=is_timed)
        return "".join(segment.text for segment in segments).strip()

    def _segments(self, samples: np.ndarray, language: str, *, skips_silence: bool, is_timed: bool) -> Any:
        """Return faster-whisper's generator of a clip's segments."""
        options: dict[str, Any] = dict.fromkeys(_SKIPPING_SILENCE)
        if skips_silence and not no_speech.is_spared(samples, self.rate, self.window_samples):
            options = _SKIPPING_SILENCE
        code = self._code_of(language)
        if language and code is None:
            used = self._default_language or "the one that it hears"
            warn_once(f"the model does not know the language {language[:40]!r}, and uses {used}")
        segments, _ = self.model.transcribe(
            samples,
            language=code or self._default_language,
            task=self.defaults.get("task", "transcribe"),
            without_timestamps=not is_timed,
            suppress_tokens=list(self._suppressed),  # it appends to the list
            **AS_IN_TORCH,
            **options,
        )
        return segments

    def _code_of(self, language: str) -> str | None:
        """Return the model's code for a language in any spelling, or None if it does not know it."""
        for code in (languages.code_of(language), languages.wider_code_of(language)) if language else ():
            if code in self.model.supported_languages and self.model.hf_tokenizer.token_to_id(f"<|{code}|>"):
                return code
        return None
