"""Whisper's decoding settings (generation_config.json): reads a folder's, and derives those of a tuned model."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import WhisperConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from ds_train.backends.huggingface.model_folder import GENERATION_CONFIG, read_json
from ds_train.backends.names import CONFIG
from ds_train.config.inheriting import without_keys

Generation = dict[str, Any]

# This key lists how tuning changed the base model's settings. If it is present, a run set the language and the task.
CHANGES_KEY = "ds_train_changes"

_TASKS = ("transcribe", "translate")
_SIZE_OF_ENGLISH_VOCABULARY = 51864
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_MODEL_KEYS = """
    is_multilingual lang_to_id task_to_id no_timestamps_token_id prev_sot_token_id alignment_heads
    max_initial_timestamp_index max_length language task
""".split()
# Search settings, each with its neutral value. Sampling settings are left out: `generate` ignores those of a file.
_NEUTRAL_SEARCH: Generation = {
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_new_tokens": None,
    "bad_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "condition_on_prev_tokens": False,
    "compression_ratio_threshold": None,
    "logprob_threshold": None,
    "no_speech_threshold": None,
}
_ALLOWED_KEYS = {*_SPECIAL_IDS, *_SUPPRESSED, *_MODEL_KEYS, *_NEUTRAL_SEARCH, CHANGES_KEY}

_WORD = re.compile(r"\s*\S+")
_MAX_BUFFERED_WORDS = 200_000


class TrainingTokens:
    """Collects the tokens of the training texts. No token spans two words, so each distinct word is encoded once."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._anywhere: set[int] = set()
        self._first: set[int] = set()
        self._words: set[str] = set()
        self._first_words: set[str] = set()
        self.has_empty_text = False

    def add(self, text: str) -> None:
        """Add the words of one training text."""
        words = _WORD.findall(f" {text.strip()}")
        if not words:
            self.has_empty_text = True
            return
        self._first_words.add(words[0])
        self._words.update(words)
        if len(self._words) > _MAX_BUFFERED_WORDS:
            self._encode_words()

    def ids(self) -> tuple[set[int], set[int]]:
        """Return the ids of the tokens that occur anywhere in a text, and of those that start a text."""
        self._encode_words()
        return self._anywhere, self._first

    def _encode_words(self) -> None:
        """Encode the buffered words, record their token ids, and empty the buffer."""
        for word in self._words:
            ids = self._encode(word.encode(errors="replace").decode())  # half a surrogate pair cannot be encoded
            self._anywhere.update(ids)
            if word in self._first_words:
                self._first.update(ids[:1])
        self._words.clear()
        self._first_words.clear()


@dataclass
class TrainingText:
    """The tokens and the languages that occur in a run's training data."""

    tokens: TrainingTokens
    languages: set[str | None] = field(default_factory=set)  # tags; None is for lines whose language is guessed

    @property
    def only_language(self) -> str | None:
        """The language tag of the training data, or None unless every line has the same one."""
        return next(iter(self.languages)) if len(self.languages) == 1 else None


def stored_in(folder: Path) -> Generation:
    """Return the folder's generation_config.json, with only the keys that decoding uses.

    Other keys are dropped, so that they never reach an export. The result is empty if there is no such file.
    """
    if not (folder / GENERATION_CONFIG).is_file():
        return {}
    values = read_json(folder / GENERATION_CONFIG)
    return {key: value for key, value in values.items() if key in _ALLOWED_KEYS and value is not None}


def read(folder: Path, config: WhisperConfig, vocabulary: dict[str, int]) -> Generation:
    """Return the folder's decoding settings, with defaults for those that old versions of transformers did not save."""
    from_config = _SPECIAL_IDS if (folder / GENERATION_CONFIG).is_file() else _SPECIAL_IDS + _SUPPRESSED
    tags = [f"<|{code}|>" for code in sorted(LANGUAGES)]
    defaults = {
        **{key: getattr(config, key, None) for key in from_config},
        "is_multilingual": "<|en|>" in vocabulary and config.vocab_size != _SIZE_OF_ENGLISH_VOCABULARY,
        "lang_to_id": {tag: vocabulary[tag] for tag in tags if tag in vocabulary},
        "task_to_id": {task: vocabulary[f"<|{task}|>"] for task in _TASKS if f"<|{task}|>" in vocabulary},
        "no_timestamps_token_id": vocabulary["<|notimestamps|>"],
        "prev_sot_token_id": vocabulary.get("<|startofprev|>"),
        "max_length": config.max_target_positions,
        "num_beams": 1,  # where this is not stated, `pipeline` takes five
    }
    values = {key: value for key, value in defaults.items() if value is not None} | stored_in(folder)
    if values["is_multilingual"]:
        return values
    # Given `lang_to_id`, `generate` puts a language into an English model's prompt, unless the prompt is forced.
    paths = [path for path in (folder / CONFIG, folder / GENERATION_CONFIG) if path.is_file()]
    if not any(read_json(path).get("forced_decoder_ids") for path in paths):
        values.setdefault(CHANGES_KEY, ["detects no language"])
    return without_keys(values, ["lang_to_id", "task_to_id", "language", "task"])


def with_prompt(values: Generation, language: str | None, task: str) -> Generation:
    """Return a copy of the decoding settings with this language tag and task as the defaults of `generate`.

    An English-only model gets neither.
    """
    values = {CHANGES_KEY: []} | without_keys(values, ["language", "task"])
    if values["is_multilingual"]:
        values["task"] = task
        if language:
            code = language.strip("<|>")
            values["language"] = code if code in LANGUAGES else language  # transformers knows others only as tags
    return values


def for_tuned_model(
    base: Generation,
    config: WhisperConfig,
    training_text: TrainingText,
    added_ids: Collection[int],
    earlier: Generation,
) -> Generation:
    """Return greedy decoding settings with which the tuned model can produce every training text.

    Tokens that occur in the training text are no longer suppressed; the base model's other suppressed tokens stay so.
    `added_ids` are suppressed too, because labels never contain them. `earlier` holds the settings of the run that is
    being resumed.
    """
    anywhere, first = training_text.tokens.ids()
    if training_text.tokens.has_empty_text:
        first = first | {config.eos_token_id}
    values: Generation = without_keys(base, _NEUTRAL_SEARCH) | {
        "num_beams": 1,
        "max_length": config.max_target_positions,
    }
    changes = {*base.get(CHANGES_KEY, ()), *earlier.get(CHANGES_KEY, ())}
    changes |= {f"ignores {key}" for key, neutral in _NEUTRAL_SEARCH.items() if base.get(key, neutral) != neutral}
    if base["max_length"] + prompt_length(base) < config.max_target_positions:
        changes.add("ignores max_length")

    for key, trained_ids in zip(_SUPPRESSED, (anywhere, first), strict=True):
        change_for = {token: f"takes {token} out of {key}" for token in base.get(key, ())}
        changes |= {change for token, change in change_for.items() if token in trained_ids}
        values[key] = [token for token, change in change_for.items() if change not in changes]
    if added_ids:
        values["suppress_tokens"] = sorted({*values["suppress_tokens"], *added_ids})
        changes.add("suppresses added tokens")
    return values | {CHANGES_KEY: sorted(changes)}


def prompt_length(values: Generation) -> int:
    """Return the length of Whisper's prompt in tokens (4, or 2 if English-only), which `max_length` does not count."""
    return 4 if values["is_multilingual"] else 2
