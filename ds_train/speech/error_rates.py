"""Character and word error rates, after the normalisation of `alignment.words`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from ds_train.hooks.events import Transcript
from ds_train.metrics.alignment import words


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
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        return 100 * self.total / max(1, self.length)


def character_errors(transcripts: Iterable[Transcript]) -> Errors:
    """The errors behind CER. Spaces do not count as characters."""
    errors = Errors()
    for transcript in transcripts:
        reference = "".join(words(transcript.reference))
        hypothesis = "".join(words(transcript.hypothesis))
        errors += _align(reference, hypothesis)
    return errors


def word_errors(transcripts: Iterable[Transcript]) -> Errors:
    """The errors behind WER."""
    errors = Errors()
    for transcript in transcripts:
        errors += _align(words(transcript.reference), words(transcript.hypothesis))
    return errors


def _align(reference: Sequence[str], hypothesis: Sequence[str]) -> Errors:
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(
        substitutions=edits["replace"],
        deletions=edits["delete"],
        insertions=edits["insert"],
        length=len(reference),
    )
