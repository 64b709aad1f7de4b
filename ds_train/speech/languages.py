"""The language that a corpus states for an utterance, however it spells that."""

import re
from collections.abc import Mapping

_FIELDS = ("text_language", "language", "lang", "locale")  # the first is FunASR's own
_CODES = {
    "chinese": "zh",
    "mandarin": "zh",
    "cmn": "zh",
    "english": "en",
    "eng": "en",
    "cantonese": "yue",
    "zh-hk": "yue",  # as Common Voice calls it
    "japanese": "ja",
    "korean": "ko",
}


def stated_in(fields: Mapping[str, str]) -> str:
    """Empty if there is none."""
    return next(filter(None, map(fields.get, _FIELDS)), "")


def code_of(language: str) -> str:
    """`en` for en, en-US, English and <|en|>."""
    name = language.strip("<|> ").lower().replace("_", "-")
    return _CODES.get(name) or re.split("[- ]", name)[0]
