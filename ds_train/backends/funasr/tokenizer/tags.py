"""SenseVoice's tags: checks them against the tokenizer, and makes one of a corpus's language column."""

from collections.abc import Mapping
from typing import Any

from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus import languages

# Each field's usual values, which an error suggests. Only for the last are there no others.
_SENSEVOICE_TAGS = {
    "text_language": "zh en yue ja ko nospeech",
    "emo_target": "NEUTRAL HAPPY SAD ANGRY FEARFUL DISGUSTED SURPRISED EMO_UNKNOWN",
    "event_target": "Speech BGM Applause Laughter Cry Sneeze Breath Cough Event_UNK",
    "with_or_wo_itn": "withitn woitn",
}


class LanguageTags:
    """Gives SenseVoice the language that a corpus states as `en`, `en-US` or `English`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def added_to(self, fields: dict[str, str]) -> dict[str, str]:
        tag = self._tag(language_in(fields))
        if tag is None:
            return fields
        return fields | {"text_language": tag}

    def is_unknown(self, fields: Mapping[str, str]) -> bool:
        """Whether the dataset's default takes the place of a stated language."""
        language = language_in(fields)
        return bool(language) and "text_language" not in fields and self._tag(language) is None

    def _tag(self, language: str) -> str | None:
        if not language:
            return None
        tag = f"<|{languages.code_of(language)}|>"
        return tag if _is_one_tag(self._tokenizer, tag) else None


def language_in(fields: Mapping[str, str]) -> str:
    """Empty where FunASR's own field has a tag already."""
    if fields.get("text_language", "").startswith("<|"):
        return ""
    return languages.stated_in(fields)


def check_sensevoice_tags(tokenizer: Any, fields: Mapping[str, str]) -> None:
    """SenseVoice takes the first four tokens as tags. One that splits into pieces shifts all the others."""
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
    ids = tokenizer.encode(tag, allowed_special="all")
    return len(ids) == 1 and tag.startswith("<|") and tokenizer.decode(ids) == tag
