"""A migration: tells whether the error rates that an earlier release stored are comparable with this release's.

The former normalization is used only for that test, and never for scoring.
"""

import re
import unicodedata

from ds_train.metrics.normalization import GREEK_WORD_IN_CAPITALS, TAGS, words

_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_PERSIAN_LETTER = re.compile("[پچژگ]")
_ARABIC_KAF_OR_YEH = re.compile("[كي]")


def was_scored_differently(reference: str) -> bool:
    """Return whether earlier releases normalized this reference differently, so that its error rate could differ."""
    if GREEK_WORD_IN_CAPITALS.search(reference):
        return True
    if _PERSIAN_LETTER.search(reference) and _ARABIC_KAF_OR_YEH.search(reference):
        return True
    text = unicodedata.normalize("NFKC", TAGS.sub(" ", reference)).lower()
    text = text.replace("<unk>", "\ufffd").replace("@@ ", "").replace("▁", " ")
    text = re.sub(r"(?<=\w)['’](?=\w)", "", text)
    text = "".join(" " if unicodedata.category(character).startswith("P") else character for character in text)
    return re.findall(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+", text) != words(reference)
