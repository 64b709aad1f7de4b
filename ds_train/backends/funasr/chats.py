"""The chats that FunASR's readers make of a chat manifest: their turns, and the audio that those name."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ds_train.speech.clips import BadUtterance
from ds_train.speech.sources.chats import END, START

_BETWEEN_TAGS = re.compile(f"{re.escape(START)}(.*?){re.escape(END)}")
HOW_TO_NAME_AUDIO = f"write {START}!PATH{END}"


class Turn(NamedTuple):
    """One exchange of a chat."""

    system: str  # empty after the first turn
    user: str
    answer: str

    @property
    def prompt(self) -> str:
        return f"{self.system}\n{self.user}"

    @property
    def paths(self) -> list[str]:
        return [inside[1:] for inside in _BETWEEN_TAGS.findall(self.prompt) if inside.startswith("!")]


def is_chat(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("user"), list) and isinstance(entry.get("assistant"), list)


def turns_of(entry: Mapping[str, Any]) -> list[Turn]:
    """As in FunASR's datasets, a message without an answer is no turn."""
    turns = []
    system = "".join(map(str, entry.get("system", [])[:1]))
    for user, answer in zip(entry["user"], entry["assistant"], strict=False):
        turns.append(Turn(system, str(user), answer_text(answer)))
        system = ""
    return turns


def turns_until_last_audio(entry: Mapping[str, Any]) -> list[Turn]:
    """The last of these is the one that is transcribed and scored. A chat without audio keeps all."""
    turns = turns_of(entry)
    for count in range(len(turns), 0, -1):
        if turns[count - 1].paths:
            return turns[:count]
    return turns


def answer_text(answer: Any) -> str:
    """An answer with `prev_content` is a list, which starts with the text."""
    if isinstance(answer, list | tuple) and answer:
        return str(answer[0])
    return str(answer)


def require_audio(entry: Mapping[str, Any], max_turns: int | None, *, holds_one_clip: bool) -> None:
    """FunASR's chat datasets would train on the text alone, without a word. A later turn may be only text."""
    turns = turns_of(entry)
    if not turns:
        raise BadUtterance("the chat holds no audio: it needs a user's message, and an assistant's answer")
    if not entry.get("system"):
        raise BadUtterance("the chat has no system message, and without one this dataset reads no audio")

    used_turns = turns[:max_turns]
    for turn in used_turns:
        _require_whole_tags(turn)
    clips = sum(len(turn.paths) for turn in used_turns)
    if clips == 0 and any(turn.paths for turn in turns):
        raise BadUtterance(f"the chat holds no audio within dataset_conf.multiturn_num_max={max_turns} turns")
    if clips == 0:
        raise BadUtterance(f"the chat holds no audio; in the user's message, {HOW_TO_NAME_AUDIO}")
    if clips > 1 and holds_one_clip:
        raise BadUtterance(f"the chat names {clips} audio files, and this dataset keeps only the last; split the chat")


def _require_whole_tags(turn: Turn) -> None:
    insides = _BETWEEN_TAGS.findall(turn.prompt)
    if turn.prompt.count(START) > len(insides):
        raise BadUtterance(f"the audio is not read, because {END} does not follow its path; {HOW_TO_NAME_AUDIO}")
    if turn.prompt.count(END) > len(insides):
        raise BadUtterance(f"the audio is not read, because {START} is missing; {HOW_TO_NAME_AUDIO}")
    if len(turn.paths) < len(insides):
        raise BadUtterance(f"the audio is not read, because the ! before its path is missing; {HOW_TO_NAME_AUDIO}")
    if "" in turn.paths:
        raise BadUtterance(f"the audio's path is empty; {HOW_TO_NAME_AUDIO}")
    if len(turn.paths) > 1:
        raise BadUtterance("one message names several audio files, and only the last is heard; give each a turn")
