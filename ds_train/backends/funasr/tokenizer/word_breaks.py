"""Cuts targets into words so that FunASR's `CharTokenizer` loses no text that it has tokens for.

On its own, it makes an unknown token of a tab or a doubled space. With a seg_dict, it also makes one unknown token of a
whole word that starts with a quote or the like. In text without spaces, that word is the whole line.

Finds new words in targets that have no spaces. FunASR looks up in a seg_dict only what stands between spaces.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from funasr.tokenizer.char_tokenizer import CharTokenizer

from ds_train.utils import patching

_UNSPELT_START = re.compile(r"([^\u4e00-\u9fa5A-Za-z0-9]+)(.*)")  # FunASR spells only a word that starts otherwise
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")  # such as <noise>, which stands for one sound

ADDED_WORDS = "added_words"  # in a tokenizer_conf, so that a second stage inherits them. FunASR ignores the key.

_PART_OF_A_LATIN_WORD = "[a-z0-9']"


def keep_known_text(tokenizer: Any) -> None:
    """Change how a stock `CharTokenizer` cuts text. Any other tokenizer is left as it is."""
    if type(tokenizer) is CharTokenizer:
        patching.replace(tokenizer, "text2tokens", partial(_cut, tokenizer.text2tokens, tokenizer))


def _cut(text2tokens: Callable[[str], list[str]], tokenizer: Any, text: str) -> list[str]:
    seg_dict = tokenizer.seg_dict
    has_token = getattr(tokenizer, "token2id", ()) if seg_dict is None else ()
    spaced = "".join(" " if character.isspace() and character not in has_token else character for character in text)
    if seg_dict is None or not spaced.strip():
        return text2tokens(spaced)
    return text2tokens(" ".join(part for word in spaced.split() for part in _parts(word, seg_dict)))


def _parts(word: str, seg_dict: Container[str]) -> Iterator[str]:
    """Yield the word, or its leading marks one by one and then the rest, if that saves any of its characters."""
    lower = word.lower()
    match = _UNSPELT_START.fullmatch(word)
    if not match or lower in seg_dict or _TAG.fullmatch(word):
        yield word
    elif match[2].lower() in seg_dict or any(character in seg_dict for character in lower):
        yield from filter(None, [*match[1], match[2]])
    else:
        yield word


def find_within_text(tokenizer: Any, conf: object) -> None:
    words = conf.get(ADDED_WORDS) if isinstance(conf, dict) else None
    if not words or getattr(tokenizer, "seg_dict", None) is None:
        return
    longest_first = sorted({word.lower() for word in words}, key=lambda word: (-len(word), word))
    pattern = re.compile(f"({'|'.join(map(_whole_word, longest_first))})")
    patching.replace(
        tokenizer, "text2tokens", partial(_cut_around_words, tokenizer.text2tokens, tokenizer.seg_dict, pattern)
    )


def _whole_word(word: str) -> str:
    """`cat` is not found in `locate`, but a Chinese word is found anywhere."""
    pattern = re.escape(word)
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[0]):
        pattern = f"(?<!{_PART_OF_A_LATIN_WORD}){pattern}"
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[-1]):
        pattern = f"{pattern}(?!{_PART_OF_A_LATIN_WORD})"
    return pattern


def _cut_around_words(
    text2tokens: Callable[[str], list[str]], seg_dict: dict[str, str], pattern: re.Pattern, text: str
) -> list[str]:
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
                spaced.extend(part)  # by its characters, as FunASR would have spelt it
    return text2tokens(" ".join(spaced))
