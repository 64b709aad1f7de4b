"""Chooses the tags and the prompt for decoding: a line's own, or else those that the model was trained with.

A run stores the options of its training data in configuration.json. When the folder is read, they override its recipe.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ds_train.backends.funasr.data import chats
from ds_train.backends.funasr.data.chats import LLM_ASR_RULES, RULES_BY_MODULE, ChatIndex
from ds_train.backends.funasr.data.datasets import FunasrDataset
from ds_train.backends.funasr.families import Family
from ds_train.backends.funasr.model import ModelParts
from ds_train.data.dataset import evenly_spaced
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus import languages
from ds_train.speech.corpus.formats.chats import AUDIO, END, START, ChatSource

Options = dict[str, Any]  # for a model's `inference`

CHAT_PROMPT = "chat_prompt"  # the one option that is ours: a `ChatPrompt` as a dict
AUTO = "auto"

_NANO_RULES = RULES_BY_MODULE["funasr.datasets.fun_asr_datasets.datasets"]
_NO_SPEECH = "nospeech"
_ROWS_SAMPLED = 1000


@dataclass(frozen=True)
class ChatPrompt:
    """The system message of a chat, and the user's text before and after the audio."""

    system: str
    before: str
    after: str

    @classmethod
    def around_audio(cls, system: str, user: str) -> "ChatPrompt | None":
        """Split a user's message into the text before and after its audio.

        Return None unless the message names exactly one audio file.
        """
        parts = AUDIO.split(user)
        if len(parts) != 2:
            return None
        return cls(system, parts[0].removesuffix(f"{START}!"), parts[1].removeprefix(END))

    def messages(self, audio: Any) -> list[dict[str, Any]]:
        """Return the chat messages that decode `audio` with this prompt.

        `audio` is a path, or for Fun-ASR-Nano also a tensor of samples.
        """
        user: dict[str, Any] = {"role": "user"}
        if not isinstance(audio, str):
            user["audio"] = audio
            audio = "!"
        user["content"] = f"{self.before}{START}!{audio}{END}{self.after}"
        return [{"role": "system", "content": self.system}, user, {"role": "assistant", "content": "null"}]


def defaults(recipe: Mapping[str, Any], family: Family) -> Options:
    """Return the decoding options for audio that has no tags and no prompt of its own."""
    options = dict(family.decode_options)
    if family.has_tags:
        language = str(recipe.get("language") or AUTO)
        options["language"] = language if language in (AUTO, _NO_SPEECH) else languages.code_of(language)
        options["use_itn"] = bool(recipe.get("use_itn", recipe.get("text_norm") == "withitn"))
    if family.takes_prompt:
        prompt = recipe.get("prompt") or (recipe.get("dataset_conf") or {}).get("prompt")
        if prompt:
            options["prompt"] = prompt
    if family.wraps_audio_in_chat and "use_itn" in recipe:
        options["itn"] = bool(recipe["use_itn"])
    # Fun-ASR-Nano writes its own prompt from these, so they replace the prompt of the training data.
    asks_for_prompt = family.wraps_audio_in_chat and (recipe.get("language") or "use_itn" in recipe)
    if recipe.get(CHAT_PROMPT) and not asks_for_prompt:
        options[CHAT_PROMPT] = recipe[CHAT_PROMPT]
    return options


def for_line(dataset: FunasrDataset, row: int, family: Family, default_options: Options) -> Options:
    """Return the decoding options for one line of a corpus: the defaults, overridden by its own tags or prompt."""
    if family.has_tags:
        return default_options | _tags_of(dataset.entry(row))
    if not _takes_chats(family):
        return default_options
    prompt = prompt_of(dataset, row)
    if prompt is None:
        return default_options
    options = {key: value for key, value in default_options.items() if key != CHAT_PROMPT}
    if prompt != stock_prompt(family):
        options[CHAT_PROMPT] = asdict(prompt)
    return options


def from_training_data(parts: ModelParts, repeats: Mapping[FunasrDataset, float]) -> Options:
    """Return the decoding options that follow from the training sets, where they differ from the model's defaults.

    Only a sample of each set's lines is read. A language is used if all of them have it, and text normalization if most
    do, unless the recipe sets that option. A prompt is used if most have it. `repeats` maps each training set to its
    repeat factor.
    """
    recipe, family = parts.options, parts.family
    found: Options = {}
    if family.has_tags:
        languages_seen = set()
        with_itn = {True: 0.0, False: 0.0}
        for dataset, row, weight in _sample_rows(repeats):
            with suppress(BadUtterance):
                tags = _tags_of(dataset.entry(row))
                languages_seen.add(tags.get("language", AUTO))
                with_itn[tags.get("use_itn", False)] += weight
        languages_seen.discard(_NO_SPEECH)
        known = set(getattr(parts.model, "lid_dict", ())) - {AUTO}
        if len(languages_seen) == 1 and languages_seen <= known and not recipe.get("language"):
            (found["language"],) = languages_seen
        if with_itn[True] > with_itn[False] and not {"use_itn", "text_norm"} & recipe.keys():
            found["use_itn"] = True
    elif _takes_chats(family):
        prompts: dict[ChatPrompt | None, float] = defaultdict(float)
        for dataset, row, weight in _sample_rows(repeats):
            with suppress(BadUtterance):
                prompts[prompt_of(dataset, row)] += weight
        # A prompt that only some lines have may hold private context, which must not reach an export.
        half = sum(prompts.values()) / 2
        for prompt, count in prompts.items():
            if prompt and prompt != stock_prompt(family) and count > half:
                found = {CHAT_PROMPT: asdict(prompt), "language": None}
    return found


def stock_prompt(family: Family) -> ChatPrompt:
    """Return FunASR's default prompt, with which an utterance that is not a chat is trained."""
    rules = _NANO_RULES if family.wraps_audio_in_chat else LLM_ASR_RULES
    system, *_ = rules.one_turn("", answer="")
    return ChatPrompt(system["content"], rules.prompt, after="")


def _takes_chats(family: Family) -> bool:
    """Return whether the family's models are given their audio inside a chat."""
    return family.wraps_audio_in_chat or family.decodes_chats


def _sample_rows(repeats: Mapping[FunasrDataset, float]) -> Iterator[tuple[FunasrDataset, int, float]]:
    """Yield (dataset, row, weight) for evenly spaced rows of each dataset.

    The weight is the number of utterances in an epoch that the row represents.
    """
    for dataset, repeat in repeats.items():
        rows = evenly_spaced(len(dataset), _ROWS_SAMPLED)
        for row in rows:
            yield dataset, row, repeat * len(dataset) / len(rows)


def _tags_of(entry: Mapping[str, Any]) -> Options:
    """Return the `language` and `use_itn` options that an entry's SenseVoice tags state."""
    tags: Options = {}
    if entry.get("text_language"):
        tags["language"] = entry["text_language"].strip("<|>")
    if entry.get("with_or_wo_itn"):
        tags["use_itn"] = entry["with_or_wo_itn"].strip("<|>") == "withitn"
    return tags


def prompt_of(dataset: FunasrDataset, row: int) -> ChatPrompt | None:
    """Return the prompt of the chat turn that is scored, or None unless the line is a chat with one clip there."""
    if isinstance(dataset.index, ChatIndex) and not _holds_chats(dataset.location(row).manifest):
        return None
    entry = dataset.entry(row)
    turns = chats.turns_until_last_audio(entry) if chats.is_chat(entry) else []
    if not turns:
        return None
    return ChatPrompt.around_audio(turns[0].system, turns[-1].user)


@cache
def _holds_chats(manifest: str) -> bool:
    """Return whether a manifest is in the chat format."""
    return ChatSource().recognises(Path(manifest))
