"""Lines up the words of a reference and a hypothesis, and joins a model's pieces of text."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from ds_train.metrics.normalization import CHINESE_AND_JAPANESE, TAGS, paired_words

_BETWEEN_UNSPACED = regex.compile(f"(?<=[{CHINESE_AND_JAPANESE}，。、？！]) (?=[{CHINESE_AND_JAPANESE}])")


class Pair(NamedTuple):
    """A word that was said, and what was heard in its place. One is empty for a deletion or an insertion."""

    said: str
    heard: str


def as_prose(pieces: Sequence[str]) -> str:
    """What a model wrote, piece after piece, as one line for people: without tags, or spaces within Chinese."""
    spaced = " ".join(TAGS.sub(" ", " ".join(pieces)).split())
    return _BETWEEN_UNSPACED.sub("", spaced)


def line_up(reference: str, hypothesis: str) -> list[Pair]:
    """Word by word. A reference such as 31415 has no words to speak of, and goes character by character."""
    said, heard = paired_words(reference, hypothesis)
    if len(said) == 1 and regex.search(r"[^\p{L}\p{M}]", said[0]):
        said = list(said[0])
        heard = list("".join(heard))

    pairs = []
    for block in Levenshtein.opcodes(said, heard):
        said_part = said[block.src_start : block.src_end]
        heard_part = heard[block.dest_start : block.dest_end]
        pairs += [Pair(*pair) for pair in zip_longest(said_part, heard_part, fillvalue="")]
    return pairs
