"""Cuts targets into words so that FunASR's `CharTokenizer` loses no text that it has tokens for.

On its own, it makes an unknown token of a tab or a doubled space. With a seg_dict, it also makes one unknown token of a
whole word that starts with a quote or the like. In text without spaces, that word is the whole line.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from funasr.tokenizer.char_tokenizer import CharTokenizer

from ds_train import patching

_UNSPELT_START = re.compile(r"([^\u4e00-\u9fa5A-Za-z0-9]+)(.*)")  # FunASR spells only a word that starts otherwise
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")  # such as <noise>, which stands for one sound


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
