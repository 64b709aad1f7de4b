"""The words of a text that are scored, and how two texts' words line up."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

# <|zh|> and the like, and a tokenizer's own marks. <unk> is a wrong token, and counts as one.
_TAGS = re.compile(r"<\|[^|<>]*\|>|</?s>|<blank>|<sil>")
_UNKNOWN = "\ufffd"  # stands for <unk>, so that it counts as one character
# Scripts that are written without spaces: each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)['’](?=\w)")
_BETWEEN_UNSPACED = re.compile(f"(?<=[{_UNSPACED}，。、？！]) (?=[{_UNSPACED}])")


class Pair(NamedTuple):
    """A word that was said, and what was heard in its place. One is empty for a deletion or an insertion."""

    said: str
    heard: str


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


def as_prose(pieces: Sequence[str]) -> str:
    """What a model wrote, piece after piece, as one line for people: without tags, or spaces within Chinese."""
    spaced = " ".join(_TAGS.sub(" ", " ".join(pieces)).split())
    return _BETWEEN_UNSPACED.sub("", spaced)


def line_up(reference: str, hypothesis: str) -> list[Pair]:
    """Word by word. A reference such as 31415 has no words to speak of, and goes character by character."""
    said = words(reference)
    heard = words(hypothesis)
    if len(said) == 1 and not said[0].isalpha():
        said = list(said[0])
        heard = list("".join(heard))

    pairs = []
    for block in Levenshtein.opcodes(said, heard):
        said_part = said[block.src_start : block.src_end]
        heard_part = heard[block.dest_start : block.dest_end]
        pairs += [Pair(*pair) for pair in zip_longest(said_part, heard_part, fillvalue="")]
    return pairs


def _space_for_punctuation(character: str) -> str:
    if unicodedata.category(character).startswith("P"):
        return " "
    return character
