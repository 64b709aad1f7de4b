"""Reads the language that a corpus states for an utterance, in any spelling."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from ds_train.speech.corpus.rows.utterances import LANGUAGE_FIELDS

_LONGEST_CODE = 3
# Whisper's tags, which SenseVoice shares, use these in place of the standard codes.
_MODELS_CODES = {"jv": "jw", "fil": "tl", "nb": "no"}
_CANTONESE_IN_COMMON_VOICE = ("zh-hk", "chinese (hong kong)")


def all_stated_in(fields: Mapping[str, str]) -> list[str]:
    """Return the values of a manifest row's language fields, in their order of precedence."""
    return [fields[name] for name in LANGUAGE_FIELDS if fields.get(name)]


def stated_in(fields: Mapping[str, str]) -> str:
    """Return the language that a manifest row states, as it is written there, or an empty string."""
    return next(iter(all_stated_in(fields)), "")


@lru_cache(maxsize=4096)
def code_of(language: str) -> str:
    """Return the code that a speech model's language tag uses: `de` for de, de-AT, deu, German and <|de|>.

    For a label that is not a language, return its first word in lower case.
    """
    label = language.strip("<|> ").lower().replace("_", "-")
    if label in _CANTONESE_IN_COMMON_VOICE:
        return "yue"
    first_word = re.split("[- ]", label)[0]
    found = _parse(label) or _parse(first_word)
    code = (found and found.prefer_macrolanguage().language) or first_word
    return _MODELS_CODES.get(code, code)


def standard_code_of(language: str) -> str | None:
    """Return the ISO 639 code of a language in any spelling, or None for a label that is not a language."""
    if language.lower() == "nan":  # a missing value, as pandas writes it
        return None
    found = _parse(code_of(language))
    return found.language if found and found.is_valid() else None


def wider_code_of(language: str) -> str | None:
    """Return the code of the language's macrolanguage, such as `ar` for Egyptian Arabic, or None."""
    if language.lower() == "nan":  # this is how pandas writes a missing value, more often than it is Min Nan
        return None
    return MACROLANGUAGES.get(code_of(language))


def _parse(label: str) -> langcodes.Language | None:
    """Return the `langcodes.Language` for a language tag or a language's name, or None if the label is neither."""
    if " " not in label and len(label.partition("-")[0]) <= _LONGEST_CODE:
        with suppress(ValueError):
            return langcodes.Language.get(label)
    with suppress(LookupError):
        return langcodes.find(label)
    return None
