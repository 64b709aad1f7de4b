"""Checks transcripts and tags against the tokenizer."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ds_train.data.audio import BadUtterance

_SENSEVOICE_TAGS = {
    "text_language": "zh en yue ja ko nospeech",
    "emo_target": "NEUTRAL HAPPY SAD ANGRY FEARFUL DISGUSTED SURPRISED EMO_UNKNOWN",
    "event_target": "Speech BGM Applause Laughter Cry Sneeze Breath Cough Event_UNK",
    "with_or_wo_itn": "withitn woitn",
}


class TagChecker:
    """SenseVoice takes the first four tokens as tags. One that splits into pieces shifts all the others."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def check(self, tags: Mapping[str, str]) -> None:
        for key, usual in _SENSEVOICE_TAGS.items():
            allowed = [f"<|{name}|>" for name in usual.split()]
            if key in tags and not (self._is_one_tag(tags[key]) and (key != "with_or_wo_itn" or tags[key] in allowed)):
                raise BadUtterance(
                    f"{key} is {tags[key]!r}; the model has {' '.join(filter(self._is_one_tag, allowed))}"
                )

    def _is_one_tag(self, tag: str) -> bool:
        ids = self._tokenizer.encode(tag, allowed_special="all")
        return len(ids) == 1 and tag.startswith("<|") and self._tokenizer.decode(ids) == tag


@dataclass(frozen=True)
class UnknownTokens:
    missing: Counter[str]
    total: int

    @property
    def rate(self) -> float:
        return self.missing.total() / max(1, self.total)

    def __str__(self) -> str:
        commonest = ", ".join(f"{token!r} ({count})" for token, count in self.missing.most_common(8))
        return f"{self.rate:.1%} of the target tokens become <unk>" + (f"; commonest: {commonest}" if commonest else "")


def unknown_tokens(tokenizer: Any, targets: Iterable[str]) -> UnknownTokens:
    tokenizer = tokenizer[0] if isinstance(tokenizer, list) else tokenizer  # a second list is meant to be small
    missing: Counter[str] = Counter()
    total = 0
    for target in targets:
        if hasattr(tokenizer, "token2id"):
            tokens = tokenizer.text2tokens(target)
            missing.update(
                token for token in tokens if token not in tokenizer.token2id or token == tokenizer.unk_symbol
            )
        elif getattr(tokenizer, "sp", None) is not None:
            tokens = tokenizer.sp.EncodeAsPieces(target)
            missing.update(token for token in tokens if tokenizer.sp.PieceToId(token) == tokenizer.sp.unk_id())
        else:  # a byte-level tokenizer has no unknown token
            tokens = []
        total += len(tokens)
    return UnknownTokens(missing, total)
