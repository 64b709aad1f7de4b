"""Aligns the words of a reference and a hypothesis, and joins a model's pieces of text."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from ds_train.metrics.normalization import CHINESE_AND_JAPANESE, TAGS, paired_words

_BETWEEN_UNSPACED = regex.compile(f"(?<=[{CHINESE_AND_JAPANESE}，。、？！]) (?=[{CHINESE_AND_JAPANESE}])")


class Pair(NamedTuple):
    """A word of the reference and the hypothesis's word for it. One is empty for a deletion or an insertion."""

    reference: str
    hypothesis: str


def join_pieces(pieces: Sequence[str]) -> str:
    """Join a model's pieces of text into one readable line, without tags or spaces between Chinese characters."""
    spaced = " ".join(TAGS.sub(" ", " ".join(pieces)).split())
    return _BETWEEN_UNSPACED.sub("", spaced)


def align_words(reference: str, hypothesis: str) -> list[Pair]:
    """Align the normalised words of both texts by edit distance, and return the pairs in order.

    A one-word reference that is not all letters, such as 31415, is aligned character by character.
    """
    reference_words, hypothesis_words = paired_words(reference, hypothesis)
    if len(reference_words) == 1 and regex.search(r"[^\p{L}\p{M}]", reference_words[0]):
        reference_words = list(reference_words[0])
        hypothesis_words = list("".join(hypothesis_words))

    pairs = []
    for block in Levenshtein.opcodes(reference_words, hypothesis_words):
        reference_part = reference_words[block.src_start : block.src_end]
        hypothesis_part = hypothesis_words[block.dest_start : block.dest_end]
        pairs += [Pair(*pair) for pair in zip_longest(reference_part, hypothesis_part, fillvalue="")]
    return pairs
