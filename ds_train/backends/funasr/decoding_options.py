"""Chooses the tags and the prompt with which a model decodes: a line's own, or else those that it was taught.

A run notes what it was taught in configuration.json, and reading the folder lays that over its recipe.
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
    """What a chat says to the model around its audio."""

    system: str
    before: str
    after: str

    @classmethod
    def around_audio(cls, system: str, user: str) -> "ChatPrompt | None":
        """Return None unless the user's message names exactly one audio file."""
        parts = AUDIO.split(user)
        if len(parts) != 2:
            return None
        return cls(system, parts[0].removesuffix(f"{START}!"), parts[1].removeprefix(END))

    def messages(self, audio: Any) -> list[dict[str, Any]]:
        """Return a chat for decoding. `audio` is a path, or for Fun-ASR-Nano also a tensor of samples."""
        user: dict[str, Any] = {"role": "user"}
        if not isinstance(audio, str):
            user["audio"] = audio
            audio = "!"
        user["content"] = f"{self.before}{START}!{audio}{END}{self.after}"
        return [{"role": "system", "content": self.system}, user, {"role": "assistant", "content": "null"}]


def defaults(recipe: Mapping[str, Any], family: Family) -> Options:
    """Return the options for audio that has no tags and no prompt of its own."""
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
    # Fun-ASR-Nano writes its own prompt from these, so they take the place of the one that was taught.
    asks_for_prompt = family.wraps_audio_in_chat and (recipe.get("language") or "use_itn" in recipe)
    if recipe.get(CHAT_PROMPT) and not asks_for_prompt:
        options[CHAT_PROMPT] = recipe[CHAT_PROMPT]
    return options


def for_line(dataset: FunasrDataset, row: int, family: Family, usual: Options) -> Options:
    """Return the options for one line of a corpus. `usual` has those that apply where the line says nothing."""
    if family.has_tags:
        return usual | _tags_of(dataset.entry(row))
    if not _takes_chats(family):
        return usual
    prompt = prompt_of(dataset, row)
    if prompt is None:
        return usual
    options = {key: value for key, value in usual.items() if key != CHAT_PROMPT}
    if prompt != stock_prompt(family):
        options[CHAT_PROMPT] = asdict(prompt)
    return options


def taught(parts: ModelParts, repeats: Mapping[FunasrDataset, float]) -> Options:
    """Return the settings that the training sets imply, where those are not the model's defaults.

    A language counts if every line has it, and a text normalisation or a prompt if most do.
    """
    recipe, family = parts.options, parts.family
    found: Options = {}
    if family.has_tags:
        spoken = set()
        with_itn = {True: 0.0, False: 0.0}
        for dataset, row, weight in _sample(repeats):
            with suppress(BadUtterance):
                tags = _tags_of(dataset.entry(row))
                spoken.add(tags.get("language", AUTO))
                with_itn[tags.get("use_itn", False)] += weight
        spoken.discard(_NO_SPEECH)
        known = set(getattr(parts.model, "lid_dict", ())) - {AUTO}
        if len(spoken) == 1 and spoken <= known and not recipe.get("language"):
            (found["language"],) = spoken
        if with_itn[True] > with_itn[False] and not {"use_itn", "text_norm"} & recipe.keys():
            found["use_itn"] = True
    elif _takes_chats(family):
        prompts: dict[ChatPrompt | None, float] = defaultdict(float)
        for dataset, row, weight in _sample(repeats):
            with suppress(BadUtterance):
                prompts[prompt_of(dataset, row)] += weight
        # A prompt that only some lines have may hold their context, which must not reach an export.
        half = sum(prompts.values()) / 2
        for prompt, count in prompts.items():
            if prompt and prompt != stock_prompt(family) and count > half:
                found = {CHAT_PROMPT: asdict(prompt), "language": None}
    return found


def stock_prompt(family: Family) -> ChatPrompt:
    """Return the prompt that an utterance is trained with if it is no chat."""
    rules = _NANO_RULES if family.wraps_audio_in_chat else LLM_ASR_RULES
    system, *_ = rules.one_turn("", answer="")
    return ChatPrompt(system["content"], rules.prompt, after="")


def _takes_chats(family: Family) -> bool:
    return family.wraps_audio_in_chat or family.decodes_chats


def _sample(repeats: Mapping[FunasrDataset, float]) -> Iterator[tuple[FunasrDataset, int, float]]:
    """Yield some rows of each dataset, each with the number of an epoch's utterances that it stands for."""
    for dataset, repeat in repeats.items():
        rows = evenly_spaced(len(dataset), _ROWS_SAMPLED)
        for row in rows:
            yield dataset, row, repeat * len(dataset) / len(rows)


def _tags_of(entry: Mapping[str, Any]) -> Options:
    tags: Options = {}
    if entry.get("text_language"):
        tags["language"] = entry["text_language"].strip("<|>")
    if entry.get("with_or_wo_itn"):
        tags["use_itn"] = entry["with_or_wo_itn"].strip("<|>") == "withitn"
    return tags


def prompt_of(dataset: FunasrDataset, row: int) -> ChatPrompt | None:
    """Return the prompt of the turn that is scored. It is None for a line that is no chat in its manifest."""
    if isinstance(dataset.index, ChatIndex) and not _holds_chats(dataset.location(row).manifest):
        return None
    entry = dataset.entry(row)
    turns = chats.turns_until_last_audio(entry) if chats.is_chat(entry) else []
    if not turns:
        return None
    return ChatPrompt.around_audio(turns[0].system, turns[-1].user)


@cache
def _holds_chats(manifest: str) -> bool:
    return ChatSource().recognises(Path(manifest))
