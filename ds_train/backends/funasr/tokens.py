"""Checks SenseVoice's tags against the tokenizer."""

from collections.abc import Mapping
from typing import Any

from ds_train.speech.audio import BadUtterance

# Each field's usual values, which an error suggests. Only for the last are there no others.
_SENSEVOICE_TAGS = {
    "text_language": "zh en yue ja ko nospeech",
    "emo_target": "NEUTRAL HAPPY SAD ANGRY FEARFUL DISGUSTED SURPRISED EMO_UNKNOWN",
    "event_target": "Speech BGM Applause Laughter Cry Sneeze Breath Cough Event_UNK",
    "with_or_wo_itn": "withitn woitn",
}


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
