"""Character and word error rates, after one stated normalisation."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from ds_train.hooks.events import Transcript

# <|zh|> and the like, and a tokenizer's own marks. <unk> is a wrong token, and counts as one.
_TAGS = re.compile(r"<\|[^|<>]*\|>|</?s>|<blank>|<sil>")
_UNKNOWN = "\ufffd"  # stands for <unk>, so that it counts as one character
# Scripts that are written without spaces: each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)['’](?=\w)")


@dataclass(frozen=True)
class Errors:
    """The edits that turn references into hypotheses. Added up over a set, they give its CER or WER."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(
            substitutions=self.substitutions + other.substitutions,
            deletions=self.deletions + other.deletions,
            insertions=self.insertions + other.insertions,
            length=self.length + other.length,
        )

    @property
    def total(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        return 100 * self.total / max(1, self.length)


def words(text: str) -> list[str]:
    """The words that are scored: without tags, case, width or punctuation."""
    text = _TAGS.sub(" ", text)
    text = unicodedata.normalize("NFKC", text).lower()
    text = text.replace("<unk>", _UNKNOWN)
    # Subword marks: "@@ " joins a piece to the next one, and SentencePiece's "▁" starts a word.
    text = text.replace("@@ ", "")
    text = text.replace("▁", " ")
    # Other punctuation parts words, but "don't" must stay one.
    text = _APOSTROPHE_IN_A_WORD.sub("", text)
    text = "".join(_space_for_punctuation(character) for character in text)
    return _WORD.findall(text)


def _space_for_punctuation(character: str) -> str:
    if unicodedata.category(character).startswith("P"):
        return " "
    return character


def character_errors(transcripts: Iterable[Transcript]) -> Errors:
    """The errors behind CER. Spaces do not count as characters."""
    errors = Errors()
    for transcript in transcripts:
        reference = "".join(words(transcript.reference))
        hypothesis = "".join(words(transcript.hypothesis))
        errors += _align(reference, hypothesis)
    return errors


def word_errors(transcripts: Iterable[Transcript]) -> Errors:
    """The errors behind WER."""
    errors = Errors()
    for transcript in transcripts:
        errors += _align(words(transcript.reference), words(transcript.hypothesis))
    return errors


def _align(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(
        substitutions=edits["replace"],
        deletions=edits["delete"],
        insertions=edits["insert"],
        length=len(reference),
    )
