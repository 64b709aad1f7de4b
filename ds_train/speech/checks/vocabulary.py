"""Measures what a tokenizer loses of some transcripts, by encoding and decoding them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ds_train.speech.dataset import SpeechDataset

_EXAMPLES = 8
_QUOTED_CHARACTERS = 60
_SUBWORD_MARKS = re.compile("@@|▁")
# What decoders write for a token that is not text, such as <s>, [UNK], or SentencePiece's sign for an unknown piece.
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z]+\]|⁇|\ufffd")


class Vocabulary(Protocol):
    """The interface through which a back end lets `TextLoss` measure one of its tokenizers."""

    name: str  # for messages, such as "the tokenizer"
    unknown: str  # how its unknown token is decoded
    is_partial: bool  # True if it is meant to cover only some words, such as keywords
    advice_on_loss: str
    advice_on_splits: str

    def wanted_text(self, text: str) -> str:
        """Return the text without the parts that the recipe tells the tokenizer to remove."""

    def round_trip(self, text: str) -> str | None:
        """Encode and then decode the text. Return None if the tokenizer cannot do that."""

    def split_words(self, text: str) -> set[str]:
        """Return the text's words that the tokenizer splits, although each has a token of its own."""


@dataclass(frozen=True)
class _Example:
    """A transcript and what it decodes to, for quoting in a message."""

    where: str
    text: str
    decoded: str

    def __str__(self) -> str:
        return f"{self.where}: {_quoted(self.text)} comes back as {_quoted(self.decoded)}"


class TextLoss:
    """Counts the characters of transcripts that a tokenizer loses, for start-up and for `ds-train check`.

    `str()` gives a summary for the user. Changes of case, character width, spaces and subword marks are not a loss.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.lost: Counter[str] = Counter()
        self.characters = 0  # of all the targets, without spaces
        self._vocabulary = vocabulary
        self._first_loss: _Example | None = None
        self._first_stray_unknown: _Example | None = None
        self._first_place_of_split: dict[str, str] = {}

    @property
    def rate(self) -> float:
        """The fraction of the target characters that are lost."""
        return self.lost.total() / max(1, self.characters)

    def exceeds(self, rate: float) -> bool:
        """Return whether the tokenizer loses more than this fraction of the characters.

        For a partial vocabulary, such as keywords, return whether it loses all of them.
        """
        if self._vocabulary.is_partial:
            return self.rate == 1
        return self.rate > rate

    def add(self, dataset: SpeechDataset, rows: Iterable[int]) -> None:
        """Encode and decode the targets of these rows, and add what is lost to the counts."""
        for row in rows:
            for text in dataset.targets(row):
                self._add_target(self._vocabulary.wanted_text(text), dataset, row)

    def other_faults(self) -> list[str]:
        """Return warnings for faults that lose no character: split words, and unknown tokens for white space."""
        faults = []
        name = self._vocabulary.name
        if self._first_place_of_split:
            words = list(self._first_place_of_split)
            listed = ", ".join(map(repr, words[:_EXAMPLES]))
            if len(words) > _EXAMPLES:
                listed += f" and {len(words) - _EXAMPLES:,} more"
            faults.append(
                f"{self._first_place_of_split[words[0]]}: {name} splits words that have a token of their own, "
                f"so those tokens are never a target: {listed}\n  {self._vocabulary.advice_on_splits}"
            )
        if self._first_stray_unknown:
            faults.append(
                f"{self._first_stray_unknown}\n"
                f"  Separate words with one plain space: {name} makes an unknown token of any other white space."
            )
        return faults

    def __str__(self) -> str:
        name = self._vocabulary.name
        if self.characters == 0:
            return f"what {name} loses is not measured: no target can be encoded and decoded"
        summary = f"{self.rate:.1%} of the target characters are lost in {name}"
        if not self.lost:
            return summary
        if not self.exceeds(0):
            return f"{summary}, which is meant to know only some words"
        commonest = ", ".join(f"{character!r} ({count})" for character, count in self.lost.most_common(_EXAMPLES))
        return f"{summary}; commonest: {commonest}\n    {self._first_loss}\n    {self._vocabulary.advice_on_loss}"

    def _add_target(self, text: str, dataset: SpeechDataset, row: int) -> None:
        """Encode and decode one target, update the counts, and keep the first example of each fault."""
        decoded = self._vocabulary.round_trip(text)
        if decoded is None or not text.strip():
            return
        self.characters += len(_without_spacing(text))
        for word in sorted(self._vocabulary.split_words(text) - self._first_place_of_split.keys()):
            self._first_place_of_split[word] = str(dataset.location(row))
        if _folded(decoded) == _folded(text):
            return

        lost = self._lost_in_target(text, decoded)
        self.lost.update(lost)
        if lost and self._first_loss is None:
            self._first_loss = _Example(str(dataset.location(row)), text, decoded)
        unknown = self._vocabulary.unknown
        has_stray_unknown = not lost and unknown in decoded and _folded(unknown) not in _folded(text)
        if has_stray_unknown and self._first_stray_unknown is None:
            self._first_stray_unknown = _Example(str(dataset.location(row)), text, decoded)

    def _lost_in_target(self, text: str, decoded: str) -> list[str]:
        """Return a list of the characters of `text` that are missing from `decoded`, with repeats.

        For a word that the tokenizer respells, as into phones, one character counts as lost per unknown token.
        """
        kept = self._without_special_tokens(decoded, text)
        if not _is_respelt(text, kept):
            return _lost_characters(text, kept)

        # A respelt word, as from a lexicon of phones, cannot be compared by character, so only unknown tokens count.
        lost: list[str] = []
        for word in text.split():
            decoded_word = self._vocabulary.round_trip(word) or ""
            kept = self._without_special_tokens(decoded_word, word)
            if _is_respelt(word, kept):
                lost += word[: decoded_word.count(self._vocabulary.unknown)]
            else:
                lost += _lost_characters(word, kept)
        return lost

    def _without_special_tokens(self, decoded: str, text: str) -> str:
        """Return `decoded` without special tokens, apart from those that `text` has too.

        Otherwise the letters of <unk> would hide lost letters.
        """
        for token in [*_SPECIAL_TOKEN.findall(decoded), self._vocabulary.unknown]:
            if token.casefold() not in "".join(text.casefold().split()):
                decoded = decoded.replace(token, "")
        return decoded


def _lost_characters(text: str, kept: str) -> list[str]:
    """Return the characters of `text` that `kept` lacks.

    They keep their spelling in `text`, because the tokenizer may lack only the capital letter.
    """
    missing = Counter(_folded(text)) - Counter(_folded(kept))
    changed = Counter(_without_spacing(text)) - Counter(kept)
    lost = []
    for character in changed.elements():
        parts = Counter(_folded(character))
        if parts & missing:
            missing -= parts
            lost.append(character)
    return lost


def _is_respelt(text: str, kept: str) -> bool:
    """Return whether `kept` has letters that `text` lacks, as when a tokenizer turns words into phones."""
    new_characters = set(_folded(kept)) - set(_folded(text))
    return any(character.isalpha() for character in new_characters)


def _folded(text: str) -> str:
    """Normalize text for comparison: NFKD, folded case, and no white space or subword marks."""
    return _without_spacing(unicodedata.normalize("NFKD", text).casefold())


def _without_spacing(text: str) -> str:
    """Return the text without white space and subword marks."""
    return "".join(_SUBWORD_MARKS.sub("", text).split())


def _quoted(text: str) -> str:
    """Return the text in quotes for a message, shortened if it is long."""
    if len(text) > _QUOTED_CHARACTERS:
        return f"{text[:_QUOTED_CHARACTERS]!r}..."
    return repr(text)
