"""Presents any of FunASR's tokenizers, or a user's own, as a `Vocabulary`."""

import re
import unicodedata
from typing import Any

from funasr.tokenizer.char_tokenizer import CharTokenizer

from ds_train.backends.funasr.model import ModelParts

_LATIN_WORD = re.compile(r"[A-Za-z0-9']+")


class FunasrVocabulary:
    """A `Vocabulary` for anything with `encode` and `decode`."""

    advice_on_loss = "Correct the targets, or use a tokenizer that has these characters."
    advice_on_splits = ""

    def __init__(self, tokenizer: Any, name: str, *, is_partial: bool) -> None:
        self.name = name
        self.is_partial = is_partial
        self.unknown = _unknown_token(tokenizer)
        self._tokenizer = tokenizer

    def round_trip(self, text: str) -> str | None:
        """Return the text after encoding and decoding it, or None if the tokenizer cannot do both."""
        try:
            decoded = self._tokenizer.decode(self._tokenizer.encode(text))
        except Exception:  # training does not need `decode`, and itself reports targets that cannot be encoded
            return None
        if not isinstance(decoded, str):
            return None
        return decoded

    def wanted_text(self, text: str) -> str:
        """Return the text without the symbols that the recipe tells the tokenizer to remove."""
        for symbol in _removed_symbols(self._tokenizer):
            text = text.replace(symbol, "")
        return text

    def split_words(self, text: str) -> set[str]:
        """Return no words: only a `CharTokenizer` is known to split words that have their own token."""
        return set()


class CharVocabulary(FunasrVocabulary):
    """A `Vocabulary` for `CharTokenizer`, which splits text without its token list, and so may never use a token."""

    advice_on_loss = "Correct the targets, or add these characters to tokenizer_conf.token_list."
    advice_on_splits = (
        "Without tokenizer_conf.seg_dict a target is cut into characters, whatever split_with_space says. "
        "Give a seg_dict, or list these words in tokenizer_conf.non_linguistic_symbols."
    )

    def __init__(self, tokenizer: Any, name: str, *, is_partial: bool) -> None:
        super().__init__(tokenizer, name, is_partial=is_partial)
        if getattr(tokenizer, "seg_dict", None) is not None:
            self.advice_on_loss = (
                "A word that tokenizer_conf.seg_dict lacks is spelt by its characters. "
                "Correct the targets, or add to seg_dict and to the token list."
            )
            self.advice_on_splits = (
                "Give each a line in tokenizer_conf.seg_dict, with the word in lower case and then its token, "
                "and set it off by spaces in the targets."
            )
        self._unused = _unused_tokens(tokenizer)
        self._unused_in_unspaced_scripts = [token for token in self._unused if is_wide(token[0])]

    def split_words(self, text: str) -> set[str]:
        """Return the text's words that have their own token, but that the tokenizer splits anyway."""
        words = {*text.split(), *_LATIN_WORD.findall(text)}
        words |= {word.lower() for word in words}
        words |= {token for token in self._unused_in_unspaced_scripts if token in text}
        return words & self._unused


def vocabularies_of(parts: ModelParts) -> list[FunasrVocabulary]:
    """Return a `Vocabulary` for each of the model's tokenizers."""
    if parts.tokenizer is None:
        return []
    if not isinstance(parts.tokenizer, list):
        return [_vocabulary(parts.tokenizer, "the tokenizer", is_partial=False)]
    vocabularies = []
    for number, tokenizer in enumerate(parts.tokenizer, start=1):
        is_partial = number > 1 and parts.family.has_keyword_tokenizer
        vocabularies.append(_vocabulary(tokenizer, f"tokenizer {number}", is_partial=is_partial))
    return vocabularies


def _vocabulary(tokenizer: Any, name: str, *, is_partial: bool) -> FunasrVocabulary:
    """Wrap a tokenizer in the `Vocabulary` class that suits it."""
    if isinstance(tokenizer, CharTokenizer) and hasattr(tokenizer, "token2id"):
        return CharVocabulary(tokenizer, name, is_partial=is_partial)
    return FunasrVocabulary(tokenizer, name, is_partial=is_partial)


def _unknown_token(tokenizer: Any) -> str:
    """Return the tokenizer's unknown token, which is <unk> by default."""
    for attribute in ("unk_symbol", "unk_token"):  # FunASR's name, and Hugging Face's
        if getattr(tokenizer, attribute, None):
            return str(getattr(tokenizer, attribute))
    return "<unk>"


def _unused_tokens(tokenizer: Any) -> set[str]:
    """Return the tokens of several characters that the tokenizer can never produce.

    A subword counts as used if the seg_dict has it in any word.
    """
    seg_dict = getattr(tokenizer, "seg_dict", None) or {}
    spellings = [spelling for word, spelling in seg_dict.items() if word == word.lower()]  # as words are looked up
    pieces = set(" ".join(spellings).split())
    longer = {token for token in tokenizer.token2id if isinstance(token, str) and len(token) > 1}
    unused = {token for token in longer - pieces if token not in tokenizer.text2tokens(token)}
    return unused - _removed_symbols(tokenizer)


def _removed_symbols(tokenizer: Any) -> set[str]:
    """Return the symbols that the recipe tells the tokenizer to remove from targets.

    These do not count as lost text. With a seg_dict, FunASR removes none.
    """
    if getattr(tokenizer, "remove_non_linguistic_symbols", False) and getattr(tokenizer, "seg_dict", None) is None:
        return set(getattr(tokenizer, "non_linguistic_symbols", ()))
    return set()


def is_wide(character: str) -> bool:
    """Return whether a character is East Asian wide, as in the scripts that are written without spaces."""
    return unicodedata.east_asian_width(character) == "W"
