"""Whisper's decoding settings, as the contents of generation_config.json: a folder's own, and a tuned model's."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import WhisperConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from ds_train.backends.huggingface.model_folder import CONFIG, GENERATION_CONFIG, read_json
from ds_train.config.inheriting import without_keys

Generation = dict[str, Any]

# Lists where tuning changed the base model's settings. It also marks a file whose language and task are a run's.
CHANGES = "ds_train_changes"

_TASKS = ("transcribe", "translate")
_SIZE_OF_ENGLISH_VOCABULARY = 51864
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")
_OF_THE_MODEL = """
    is_multilingual lang_to_id task_to_id no_timestamps_token_id prev_sot_token_id alignment_heads
    max_initial_timestamp_index max_length language task
""".split()
# These change what is decoded, unless they have the value here. `generate` ignores a file's sampling settings.
_SEARCH: Generation = {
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
_ALLOWED_KEYS = {*_SPECIAL_IDS, *_SUPPRESSED, *_OF_THE_MODEL, *_SEARCH, CHANGES}

_WORD = re.compile(r"\s*\S+")
_MOST_WORDS_HELD = 200_000


class TaughtTokens:
    """Collects the tokens of the training texts. No token spans two words, so each distinct word is encoded once."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self._anywhere: set[int] = set()
        self._first: set[int] = set()
        self._words: set[str] = set()
        self._first_words: set[str] = set()
        self.has_empty_text = False

    def add(self, text: str) -> None:
        words = _WORD.findall(f" {text.strip()}")
        if not words:
            self.has_empty_text = True
            return
        self._first_words.add(words[0])
        self._words.update(words)
        if len(self._words) > _MOST_WORDS_HELD:
            self._encode_words()

    def ids(self) -> tuple[set[int], set[int]]:
        """Return the tokens that occur anywhere in a text, and those that start one."""
        self._encode_words()
        return self._anywhere, self._first

    def _encode_words(self) -> None:
        for word in self._words:
            ids = self._encode(word.encode(errors="replace").decode())  # half a surrogate pair cannot be encoded
            self._anywhere.update(ids)
            if word in self._first_words:
                self._first.update(ids[:1])
        self._words.clear()
        self._first_words.clear()


@dataclass
class Taught:
    """What a run's training data asks the model to write."""

    tokens: TaughtTokens
    languages: set[str | None] = field(default_factory=set)  # tags; None is for lines whose language is guessed

    @property
    def only_language(self) -> str | None:
        return next(iter(self.languages)) if len(self.languages) == 1 else None


def stored_in(folder: Path) -> Generation:
    """Return the keys of the folder's file that decoding uses. All others are dropped, and so never reach an export."""
    if not (folder / GENERATION_CONFIG).is_file():
        return {}
    values = read_json(folder / GENERATION_CONFIG)
    return {key: value for key, value in values.items() if key in _ALLOWED_KEYS and value is not None}


def read(folder: Path, config: WhisperConfig, vocabulary: dict[str, int]) -> Generation:
    """Return the folder's own settings. What an early version of transformers did not save is filled in."""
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
        values.setdefault(CHANGES, ["detects no language"])
    return without_keys(values, ["lang_to_id", "task_to_id", "language", "task"])


def with_prompt(values: Generation, language: str | None, task: str) -> Generation:
    """Return settings under which `generate` takes this language tag and this task when it is given none."""
    values = {CHANGES: []} | without_keys(values, ["language", "task"])
    if values["is_multilingual"]:
        values["task"] = task
        if language:
            code = language.strip("<|>")
            values["language"] = code if code in LANGUAGES else language  # transformers knows others only as tags
    return values


def for_tuned_model(
    base: Generation, config: WhisperConfig, taught: Taught, added_ids: Collection[int], earlier: Generation
) -> Generation:
    """Return greedy settings that can decode every training text. `earlier` are those of the run that is resumed.

    The base model's other symbols stay suppressed. `added_ids` join them, since the labels never have those.
    """
    anywhere, first = taught.tokens.ids()
    if taught.tokens.has_empty_text:
        first = first | {config.eos_token_id}
    values: Generation = without_keys(base, _SEARCH) | {"num_beams": 1, "max_length": config.max_target_positions}
    changes = {*base.get(CHANGES, ()), *earlier.get(CHANGES, ())}
    changes |= {f"ignores {key}" for key, usual in _SEARCH.items() if base.get(key, usual) != usual}
    if base["max_length"] + prompt_length(base) < config.max_target_positions:
        changes.add("ignores max_length")

    for key, taught_ids in zip(_SUPPRESSED, (anywhere, first), strict=True):
        change_for = {token: f"takes {token} out of {key}" for token in base.get(key, ())}
        changes |= {change for token, change in change_for.items() if token in taught_ids}
        values[key] = [token for token, change in change_for.items() if change not in changes]
    if added_ids:
        values["suppress_tokens"] = sorted({*values["suppress_tokens"], *added_ids})
        changes.add("suppresses added tokens")
    return values | {CHANGES: sorted(changes)}


def prompt_length(values: Generation) -> int:
    """Return the number of tokens before the text, which `generate` allows on top of `max_length`."""
    return 4 if values["is_multilingual"] else 2
