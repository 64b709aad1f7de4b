"""Checks SenseVoice's tags against its tokenizer, and turns a corpus's language column into a tag."""

from collections.abc import Mapping
from typing import Any

from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus import languages

# Each field's usual values, which an error suggests. Only the last field allows no other values.
_SENSEVOICE_TAGS = {
    "text_language": "zh en yue ja ko nospeech",
    "emo_target": "NEUTRAL HAPPY SAD ANGRY FEARFUL DISGUSTED SURPRISED EMO_UNKNOWN",
    "event_target": "Speech BGM Applause Laughter Cry Sneeze Breath Cough Event_UNK",
    "with_or_wo_itn": "withitn woitn",
}


class LanguageTags:
    """Converts a language that a corpus states as `en`, `en-US` or `English` into SenseVoice's tag."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def added_to(self, fields: dict[str, str]) -> dict[str, str]:
        """Return the fields with `text_language` set to the tag of their language, if the model has such a tag."""
        tag = self._tag(language_in(fields))
        if tag is None:
            return fields
        return fields | {"text_language": tag}

    def is_unknown(self, fields: Mapping[str, str]) -> bool:
        """Return whether the fields state a language without a tag, so that the dataset's default is used."""
        language = language_in(fields)
        return bool(language) and "text_language" not in fields and self._tag(language) is None

    def _tag(self, language: str) -> str | None:
        """Return the model's tag for a language, or None if it has none."""
        if not language:
            return None
        tag = f"<|{languages.code_of(language)}|>"
        return tag if _is_one_tag(self._tokenizer, tag) else None


def language_in(fields: Mapping[str, str]) -> str:
    """Return the language that a manifest line's fields state, or "" if none or if `text_language` holds a tag."""
    if fields.get("text_language", "").startswith("<|"):
        return ""
    return languages.stated_in(fields)


def check_sensevoice_tags(tokenizer: Any, fields: Mapping[str, str]) -> None:
    """Raise BadUtterance if a manifest line has a language, emotion, event or text-norm tag that the model lacks.

    SenseVoice takes the first four tokens as tags, so a tag that splits into pieces would shift all the others.
    """
    for field, names in _SENSEVOICE_TAGS.items():
        if field not in fields:
            continue
        tag = fields[field]
        usual_tags = [f"<|{name}|>" for name in names.split()]
        is_allowed = field != "with_or_wo_itn" or tag in usual_tags
        if not (is_allowed and _is_one_tag(tokenizer, tag)):
            available = [usual for usual in usual_tags if _is_one_tag(tokenizer, usual)]
            raise BadUtterance(f"{field} is {tag!r}; the model has {' '.join(available)}")


def _is_one_tag(tokenizer: Any, tag: str) -> bool:
    """Return whether the text is a `<|...|>` tag that the tokenizer encodes as a single token."""
    ids = tokenizer.encode(tag, allowed_special="all")
    return len(ids) == 1 and tag.startswith("<|") and tokenizer.decode(ids) == tag
