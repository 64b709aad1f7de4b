"""Scores a model's transcripts of a corpus, and tests whether it is significantly better than another model."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.data.corpus import Corpus
from ds_train.data.dataset import Location
from ds_train.hooks.events import Transcript
from ds_train.metrics.alignment import Pair, align_words
from ds_train.metrics.stats import CER, WER
from ds_train.speech.audio.clips import Clip
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.scoring.error_rates import Errors, character_errors, word_errors

_RESAMPLES = 10_000
_SEED = 0
_TAILS_PERCENT = (2.5, 97.5)
# Five utterances all favour the same model by chance in 1 case of 16, so 95% confidence needs at least six.
FEWEST_UTTERANCES = 6

BETTER = "better"
WORSE = "worse"
TOO_CLOSE = "too close to call"


@dataclass(frozen=True)
class Origin:
    """The manifest line that lists an utterance, and the place of its audio.

    The key alone is not enough, because the spans of one file may share a key.
    """

    location: Location
    clip: Clip | None  # None where the user's own dataset class finds the audio

    @classmethod
    def of(cls, corpus: Corpus[SpeechDataset], item_id: int) -> "Origin":
        """Return the origin of the utterance with this id."""
        dataset, row = corpus.find(item_id)
        return cls(dataset.location(row), dataset.clip(row))

    def values(self) -> dict[str, object]:
        """Return the audio's path, span and channel, and the manifest and line, as a dict for JSON.

        Audio inside an archive also gets its range of bytes.
        """
        clip = self.clip
        values = {
            "source": clip and str(clip.path),
            **{name: getattr(clip, name, None) for name in ("start", "end", "channel")},
        }
        if clip and clip.size is not None:
            values |= {"byte_offset": clip.offset, "byte_count": clip.size}
        return values | {"manifest": self.location.manifest, "line": self.location.line}

    def __str__(self) -> str:
        clip = self.clip
        if clip is None:
            return str(self.location)
        parts = [clip.name]
        if clip.end is not None:
            parts.append(f"{clip.start:.2f} to {clip.end:.2f} s")
        elif clip.start:
            parts.append(f"from {clip.start:.2f} s")
        if clip.channel is not None:
            parts.append(f"channel {clip.channel}")
        return f"{', '.join(parts)} ({self.location})"


class Evaluation:
    """One model's transcripts of a corpus, with the character and word errors of each, by utterance id."""

    def __init__(self, transcripts: Mapping[int, Transcript]) -> None:
        self.transcripts = transcripts
        self.errors = {
            CER.name: {item_id: character_errors([each]) for item_id, each in transcripts.items()},
            WER.name: {item_id: word_errors([each]) for item_id, each in transcripts.items()},
        }

    def total(self, rate: str, ids: Iterable[int] | None = None) -> Errors:
        """Return the summed `Errors` of these utterances, or of all. `rate` chooses CER or WER by name."""
        if ids is None:
            ids = self.transcripts
        return sum((self.errors[rate][item_id] for item_id in ids), Errors())

    def differences_from(self, other: "Evaluation") -> dict[str, "Difference"]:
        """Return this model's CER and WER minus those of another on the same utterances, by the rate's name."""
        return {
            rate: difference(list(errors.values()), list(other.errors[rate].values()))
            for rate, errors in self.errors.items()
        }

    def worst(self, count: int) -> list[int]:
        """Return the ids of up to `count` utterances with the most character errors, worst first."""
        return _largest({item_id: errors.total for item_id, errors in self.errors[CER.name].items()}, count)

    def better_than(self, other: "Evaluation", rate: str, count: int) -> list[int]:
        """Return the ids of up to `count` utterances on which this model has fewer errors than `other`.

        The largest gain comes first.
        """
        ours = self.errors[rate]
        theirs = other.errors[rate]
        return _largest({item_id: theirs[item_id].total - ours[item_id].total for item_id in ours}, count)

    def confusions(self, count: int) -> list[tuple[Pair, int]]:
        """Return the `count` commonest word errors, each as a (reference, hypothesis) pair with its count.

        Insertions and deletions are included: one word of their pair is empty.
        """
        pairs: Counter[Pair] = Counter()
        for transcript in self.transcripts.values():
            pairs.update(align_words(transcript.reference, transcript.hypothesis))
        return [(pair, times) for pair, times in pairs.most_common() if pair.reference != pair.hypothesis][:count]


def _largest(values: Mapping[int, int], count: int) -> list[int]:
    """Return the ids of the `count` largest values above zero, largest first."""
    above_zero = [item_id for item_id, value in values.items() if value > 0]
    return heapq.nlargest(count, above_zero, key=values.__getitem__)


@dataclass(frozen=True)
class Difference:
    """One error rate minus another, in percentage points, with the ends of its 95% confidence interval.

    Empty references have no rate. The difference is then in the number of errors, which are all insertions.
    """

    points: float
    low: float
    high: float
    utterances: int

    @property
    def verdict(self) -> str:
        """`BETTER` or `WORSE` if the first model has significantly fewer or more errors than the second.

        The verdict is `TOO_CLOSE` if the interval includes zero, or with fewer than `FEWEST_UTTERANCES` utterances.
        """
        if self.utterances < FEWEST_UTTERANCES or self.low <= 0 <= self.high:
            return TOO_CLOSE
        return BETTER if self.high < 0 else WORSE


def difference(ours: Sequence[Errors], theirs: Sequence[Errors]) -> Difference:
    """Return our error rate minus theirs in percentage points, with a 95% interval from a paired percentile bootstrap.

    Both sequences hold the errors of the same utterances, in the same order. If all references are empty, the
    difference is in numbers of errors.
    """
    extra_errors = np.array([one.total - other.total for one, other in zip(ours, theirs, strict=True)])
    lengths = np.array([errors.length for errors in ours])
    count = len(lengths)
    whole_length = lengths.sum()

    def points(drawn: np.ndarray) -> float:
        """Return the difference in error rate on the utterances at these positions."""
        if not whole_length:
            return float(extra_errors[drawn].sum())
        # A resample may hold only empty references.
        return float(100 * extra_errors[drawn].sum() / (lengths[drawn].sum() or whole_length))

    random = np.random.default_rng(_SEED)
    resampled = [points(random.integers(count, size=count)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(resampled, _TAILS_PERCENT).tolist()
    return Difference(points(np.arange(count)), low, high, count)
