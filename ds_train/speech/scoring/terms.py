"""Counts how often a model gets a user's own terms right, such as names and jargon, which hardly move its WER."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ds_train.hooks.events import Transcript
from ds_train.metrics.normalization import words_for_searching


@dataclass
class TermCounts:
    """How often a term, or any of several, is in the references, and how often a model wrote it."""

    occurrences: int = 0  # in the references
    found: int = 0
    false_alarms: int = 0

    def __add__(self, other: "TermCounts") -> "TermCounts":
        return TermCounts(
            self.occurrences + other.occurrences, self.found + other.found, self.false_alarms + other.false_alarms
        )

    @property
    def recall(self) -> float | None:
        """The percentage of the occurrences that were found, or None if there are none."""
        return 100 * self.found / self.occurrences if self.occurrences else None


def count_terms(terms: Iterable[str], transcripts: Iterable[Transcript]) -> dict[str, TermCounts]:
    """Return the counts of each term. Of terms that are scored alike, such as `Ohm` and `ohm`, the first is kept.

    Within an utterance, a term is found as often as both texts have it, and its other uses in the hypothesis are false
    alarms.
    """
    spellings: dict[tuple[str, ...], str] = {}
    for term in terms:
        spellings.setdefault(tuple(words_for_searching(term)), term)
    spellings.pop((), None)
    lengths = set(map(len, spellings))

    counts = {term: TermCounts() for term in spellings.values()}
    for transcript in transcripts:
        texts = map(words_for_searching, (transcript.reference, transcript.hypothesis))
        in_reference, in_hypothesis = (_phrases(text, lengths) for text in texts)
        for phrase in filter(spellings.__contains__, in_reference | in_hypothesis):
            found = min(in_reference[phrase], in_hypothesis[phrase])
            counts[spellings[phrase]] += TermCounts(in_reference[phrase], found, in_hypothesis[phrase] - found)
    return counts


def _phrases(text: Sequence[str], lengths: Iterable[int]) -> Counter[tuple[str, ...]]:
    """Count a text's runs of words that have one of these lengths."""
    return Counter(tuple(text[first : first + size]) for size in lengths for first in range(len(text) - size + 1))
