"""Character and word error rates, after the normalisation of `metrics/normalization.py`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex
from rapidfuzz.distance import Levenshtein

from ds_train.hooks.events import Transcript
from ds_train.metrics.normalization import CHINESE_AND_JAPANESE, SOUTHEAST_ASIAN, TAGS, paired_words
from ds_train.metrics.normalization import words as words
from ds_train.metrics.stats import CER, INSERTED_WORDS, WER

_LETTER = regex.compile(r"[\p{L}\p{M}]")
_SYLLABLE_CHARACTER = regex.compile(rf"(?=\p{{L}})[{CHINESE_AND_JAPANESE}]")
_UNSPACED_LETTER = regex.compile(rf"(?=[\p{{L}}\p{{M}}])[{SOUTHEAST_ASIAN}\p{{Tibetan}}\p{{Javanese}}\p{{Balinese}}]")
_LETTERS_PER_SYLLABLE = 3


@dataclass(frozen=True)
class Errors:
    """The edits that turn references into hypotheses. Added up over a set, they give its CER or WER."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0  # of the reference

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(
            substitutions=self.substitutions + other.substitutions,
            deletions=self.deletions + other.deletions,
            insertions=self.insertions + other.insertions,
            length=self.length + other.length,
        )

    @property
    def total(self) -> int:
        """The sum of substitutions, deletions and insertions."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float | None:
        """The error rate in percent, or None if the references are empty."""
        if not self.length:
            return None
        return 100 * self.total / self.length


def is_written_without_spaces(references: Iterable[str]) -> bool:
    """Return whether most of the text is in scripts without spaces between words, such as Chinese or Thai.

    CER is then the primary metric. A Chinese or Japanese character counts as the letters of one syllable.
    """
    unspaced = spaced = 0
    for reference in references:
        text = TAGS.sub("", reference)
        syllables = len(_SYLLABLE_CHARACTER.findall(text))
        letters = len(_UNSPACED_LETTER.findall(text))
        unspaced += _LETTERS_PER_SYLLABLE * syllables + letters
        spaced += len(_LETTER.findall(text)) - syllables - letters
    return unspaced > spaced


def stats_of(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """Return a dict with a set's CER and WER in percent, or {} for no transcripts.

    If all references are empty, the dict has the number of inserted words instead.
    """
    if not transcripts:
        return {}
    by_word = word_errors(transcripts)
    cer, wer = character_errors(transcripts).percent, by_word.percent
    if cer is None or wer is None:
        return {INSERTED_WORDS: float(by_word.insertions)}
    return {CER.name: cer, WER.name: wer}


def character_errors(transcripts: Iterable[Transcript]) -> Errors:
    """Count the character edits of all the transcripts, for CER. Spaces do not count as characters."""
    errors = Errors()
    for transcript in transcripts:
        reference, hypothesis = paired_words(transcript.reference, transcript.hypothesis)
        errors += _count_edits("".join(reference), "".join(hypothesis))
    return errors


def word_errors(transcripts: Iterable[Transcript]) -> Errors:
    """Count the word edits of all the transcripts, for WER."""
    errors = Errors()
    for transcript in transcripts:
        errors += _count_edits(*paired_words(transcript.reference, transcript.hypothesis))
    return errors


def _count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    """Count the substitutions, deletions and insertions that turn the reference into the hypothesis."""
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(
        substitutions=edits["replace"],
        deletions=edits["delete"],
        insertions=edits["insert"],
        length=len(reference),
    )
