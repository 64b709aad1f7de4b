"""Character and word error rates, after one stated normalisation."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from rapidfuzz.distance import Levenshtein

# <|zh|> and the like, and a tokenizer's own marks. <unk> is a wrong token, and counts as one.
_TAGS = re.compile(r"<\|[^|<>]*\|>|</?s>|<blank>|<sil>")
_UNKNOWN = "\ufffd"
# Scripts that are written without spaces: each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)['’](?=\w)")


@dataclass(frozen=True)
class Transcript:
    key: str
    reference: str
    hypothesis: str


@dataclass(frozen=True)
class Errors:
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        return 100 * self.total / max(1, self.length)


def words(text: str) -> list[str]:
    """Without tags, case, width or punctuation."""
    text = unicodedata.normalize("NFKC", _TAGS.sub(" ", text)).lower().replace("<unk>", _UNKNOWN)
    text = _APOSTROPHE_IN_A_WORD.sub("", text.replace("@@ ", "").replace("▁", " "))
    return _WORD.findall("".join(" " if unicodedata.category(letter)[0] == "P" else letter for letter in text))


def character_errors(transcripts: Iterable[Transcript]) -> Errors:
    return sum((_align("".join(words(row.reference)), "".join(words(row.hypothesis))) for row in transcripts), Errors())


def word_errors(transcripts: Iterable[Transcript]) -> Errors:
    return sum((_align(words(row.reference), words(row.hypothesis)) for row in transcripts), Errors())


def _align(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(edits["replace"], edits["delete"], edits["insert"], len(reference))
