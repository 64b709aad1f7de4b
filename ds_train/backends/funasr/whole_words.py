"""Finds new words in targets that have no spaces. FunASR looks up in a seg_dict only what stands between spaces."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ds_train import patching

ADDED_WORDS = "added_words"  # in a tokenizer_conf, so that a second stage inherits them. FunASR ignores the key.

_PART_OF_A_LATIN_WORD = "[a-z0-9']"


def find_within_text(tokenizer: Any, conf: object) -> None:
    words = conf.get(ADDED_WORDS) if isinstance(conf, dict) else None
    if not words or getattr(tokenizer, "seg_dict", None) is None:
        return
    longest_first = sorted({word.lower() for word in words}, key=lambda word: (-len(word), word))
    pattern = re.compile(f"({'|'.join(map(_whole_word, longest_first))})")
    patching.replace(tokenizer, "text2tokens", partial(_cut, tokenizer.text2tokens, tokenizer.seg_dict, pattern))


def _whole_word(word: str) -> str:
    """`cat` is not found in `locate`, but a Chinese word is found anywhere."""
    pattern = re.escape(word)
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[0]):
        pattern = f"(?<!{_PART_OF_A_LATIN_WORD}){pattern}"
    if re.fullmatch(_PART_OF_A_LATIN_WORD, word[-1]):
        pattern = f"{pattern}(?!{_PART_OF_A_LATIN_WORD})"
    return pattern


def _cut(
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
