"""Fits transcripts to the letter case and the punctuation of a CTC vocabulary."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

import regex

from ds_train.speech.corpus.languages import code_of
from ds_train.utils.text import counted

MARKS_IN_WORDS = "'-·་׳״"  # punctuation that is part of the spelling, as in Catalan, Tibetan and Hebrew

_TAG = regex.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # such as <|en|> or [noise]
_DASH = regex.compile(r"(?<!\w)-|-(?!\w)")
_APOSTROPHE_IN_A_WORD = regex.compile(r"(?<=\w)[‘’`´＇](?=\w)")
_LAST_CAPITAL_SIGMA = regex.compile(r"(?<=\p{L}\p{M}*)Σ(?!\p{L})")
_LAST_SIGMA = "\ufdd0"  # a code that is no character stands for that Σ, whose lower case is ς
_WORD_DELIMITERS = "|▁"
_SPOKEN_PUNCTUATION = "%‰&@#§"
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and in Indic scripts
_WITH_A_DOTLESS_I = ("tr", "az")
_EXAMPLES = 8


class Spelling:
    """The case and the punctuation that a vocabulary has. Letters and digits that it lacks are left in the text."""

    def __init__(self, symbols: Iterable[str], language: str | None) -> None:
        self.characters = {symbol for symbol in symbols if len(symbol) == 1} - set(_WORD_DELIMITERS)
        capitals = sum(map(str.isupper, self.characters))
        small = sum(map(str.islower, self.characters))
        self.case = "lower" if 4 * capitals <= small else "upper" if 4 * small <= capitals else None
        self._has_dotless_i = code_of(language or "") in _WITH_A_DOTLESS_I
        self._fitted: dict[str, str] = {}

    def fit(self, text: str) -> str:
        """Return the text in the vocabulary's case, without tags or punctuation that the vocabulary lacks."""
        return " ".join("".join(map(self._fit_character, _prepared(text))).split())

    def fitted_counts(self, counts: Counter[str]) -> Counter[str]:
        """Return how often each character occurs in the fitted text, given the counts of `count_characters`."""
        fitted: Counter[str] = Counter()
        for character, count in counts.items():
            for each in self._fit_character(character).strip():
                fitted[each] += count
        return fitted

    def changes(self, counts: Counter[str], tags: int) -> list[str]:
        """Return phrases that say what fitting does to a text, given the results of `count_characters`."""
        changed = {each: count for each, count in counts.items() if self._fit_character(each) != _plain(each)}
        removed = Counter({each: count for each, count in changed.items() if not self._fit_character(each).strip()})
        recased = sum(changed.values()) - removed.total()
        phrases = [f"{counted(recased, 'letter')} put in {self.case} case"] if recased else []
        phrases += [f"{commonest(removed)} removed"] if removed else []
        return phrases + ([f"{counted(tags, 'tag')} removed"] if tags else [])

    def _fit_character(self, character: str) -> str:
        if character not in self._fitted:
            self._fitted[character] = self._replacement(character)
        return self._fitted[character]

    def _replacement(self, character: str) -> str:
        """Return what a character becomes: itself, its other case, a space, or nothing."""
        if character.isspace() or character in _WORD_DELIMITERS:
            return " "
        cased, character = self._in_case(character), _plain(character)
        if cased in self.characters:
            return cased
        if character in self.characters:
            return character
        category = unicodedata.category(character)
        if character == "'" or (category in ("Cc", "Cf", "Cs") and character not in _JOINERS):
            return ""
        if category.startswith("P") and character not in _SPOKEN_PUNCTUATION:
            return "" if unicodedata.east_asian_width(character) in ("W", "F") else " "  # Chinese has no spaces
        return cased

    def _in_case(self, character: str) -> str:
        """Return the character in the vocabulary's case. One that would merge with another, such as ß, stays."""
        if self.case == "lower":
            special = {"İ": "i", "I": "ı" if self._has_dotless_i else "i", _LAST_SIGMA: "ς"}
            return special.get(character, character.lower())
        if self.case is None:
            return _plain(character)
        if character in ("ς", _LAST_SIGMA):
            return "Σ"
        if self._has_dotless_i and character in "iı":
            return "İ" if character == "i" else "I"
        return character.upper() if character.upper().lower() == character else character


def count_characters(texts: Iterable[str]) -> tuple[Counter[str], int]:
    """Return how often each character other than white space occurs in the texts, and how many tags they have."""
    counts: Counter[str] = Counter()
    tags = 0
    for text in texts:
        counts.update("".join(_prepared(text).split()))
        tags += len(_TAG.findall(text))
    return counts, tags


def commonest(counts: Counter[str], among: Collection[str] | None = None) -> str:
    """Return the commonest characters with their counts, for a message."""
    listed = [(each, count) for each, count in counts.most_common() if among is None or each in among]
    more = f" and {len(listed) - _EXAMPLES:,} more" if len(listed) > _EXAMPLES else ""
    return ", ".join(f"{each!r} ({count:,})" for each, count in listed[:_EXAMPLES]) + more


def _prepared(text: str) -> str:
    """Return the text with composed accents and plain apostrophes, and without tags or dashes."""
    text = _DASH.sub(" ", _TAG.sub(" ", text))
    text = _APOSTROPHE_IN_A_WORD.sub("'", unicodedata.normalize("NFC", text))
    return _LAST_CAPITAL_SIGMA.sub(_LAST_SIGMA, text)


def _plain(character: str) -> str:
    """Return a character of a prepared text as the user wrote it."""
    return "Σ" if character == _LAST_SIGMA else character
