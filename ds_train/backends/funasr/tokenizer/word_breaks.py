"""Patches how FunASR's `CharTokenizer` splits targets, so that it loses no text that it has tokens for.

Unpatched, it turns a tab or a doubled space into an unknown token. With a seg_dict, it also turns a whole word that
starts with a quote or a similar mark into one unknown token; in text without spaces, that is the whole line. And it
looks up only whole space-separated words, so it would miss added words in such text.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from funasr.tokenizer.char_tokenizer import CharTokenizer

from ds_train.utils import patching

_LEADING_MARKS = re.compile(r"([^\u4e00-\u9fa5A-Za-z0-9]+)(.*)")  # FunASR makes such a word one unknown token
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")  # such as <noise>, which stands for one sound

ADDED_WORDS = "added_words"  # in a tokenizer_conf, so that a second stage inherits them. FunASR ignores the key.

_PART_OF_A_LATIN_WORD = "[a-z0-9']"


def keep_known_text(tokenizer: Any) -> None:
    """Patch a stock `CharTokenizer` so that odd white space and leading punctuation do not become unknown tokens.

    Any other tokenizer is left as it is.
    """
    if type(tokenizer) is CharTokenizer:
        patching.replace(tokenizer, "text2tokens", partial(_tokenize, tokenizer.text2tokens, tokenizer))


def _tokenize(text2tokens: Callable[[str], list[str]], tokenizer: Any, text: str) -> list[str]:
    """Tokenize text after normalizing its white space and, with a seg_dict, splitting leading punctuation off words."""
    seg_dict = tokenizer.seg_dict
    has_token = getattr(tokenizer, "token2id", ()) if seg_dict is None else ()
    spaced = "".join(" " if character.isspace() and character not in has_token else character for character in text)
    if seg_dict is None or not spaced.strip():
        return text2tokens(spaced)
    return text2tokens(" ".join(part for word in spaced.split() for part in _split_leading_marks(word, seg_dict)))


def _split_leading_marks(word: str, seg_dict: Container[str]) -> Iterator[str]:
    """Yield the word, or its leading punctuation marks one by one and then the rest.

    It is split only if that keeps some of it from becoming an unknown token.
    """
    lower = word.lower()
    match = _LEADING_MARKS.fullmatch(word)
    if not match or lower in seg_dict or _TAG.fullmatch(word):
        yield word
    elif match[2].lower() in seg_dict or any(character in seg_dict for character in lower):
        yield from filter(None, [*match[1], match[2]])
    else:
        yield word


def match_added_words(tokenizer: Any, conf: object) -> None:
    """Patch a tokenizer with a seg_dict to find the conf's added words even where no spaces surround them."""
    words = conf.get(ADDED_WORDS) if isinstance(conf, dict) else None
    if not words or getattr(tokenizer, "seg_dict", None) is None:
        return
    longest_first = sorted({word.lower() for word in words}, key=lambda word: (-len(word), word))
    pattern = re.compile(f"({'|'.join(map(_whole_word_pattern, longest_first))})")
    patching.replace(
        tokenizer,
        "text2tokens",
        partial(_tokenize_with_added_words, tokenizer.text2tokens, tokenizer.seg_dict, pattern),
    )


def _whole_word_pattern(word: str) -> str:
    """Return a regular expression that matches the word, but not inside a longer Latin word.

    `cat` is not found in `locate`, but a Chinese word is found anywhere.
    """
    pattern = re.escape(word)
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[0]):
        pattern = f"(?<!{_PART_OF_A_LATIN_WORD}){pattern}"
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[-1]):
        pattern = f"{pattern}(?!{_PART_OF_A_LATIN_WORD})"
    return pattern


def _tokenize_with_added_words(
    text2tokens: Callable[[str], list[str]], seg_dict: dict[str, str], pattern: re.Pattern, text: str
) -> list[str]:
    """Lower-case the text, put spaces around the added words that `pattern` finds, and return its tokens.

    Text that touches an added word is split into characters. A word that the seg_dict has is left whole.
    """
    spaced = []
    for stretch in text.strip().lower().split(" "):
        if stretch in seg_dict or not pattern.search(stretch):
            spaced.append(stretch)
            continue
        for number, part in enumerate(pattern.split(stretch)):
            is_new_word = number % 2 == 1
            if is_new_word:
                spaced.append(part)
            else:
                spaced.extend(part)  # character by character, as FunASR would split it
    return text2tokens(" ".join(spaced))
