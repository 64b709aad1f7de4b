"""A model's transcripts of a corpus, scored: the rates, the worst utterances, and the commonest confusions."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ds_train.data.corpus import Corpus
from ds_train.data.dataset import Location
from ds_train.hooks.events import Transcript
from ds_train.metrics.alignment import Pair, line_up
from ds_train.speech.clips import Clip
from ds_train.speech.dataset import SpeechDataset
from ds_train.speech.error_rates import Errors, character_errors, word_errors

RATES = ("cer", "wer")


@dataclass(frozen=True)
class Origin:
    """Where an utterance is listed, and where its audio is. Its key may not say, since spans of a file share one."""

    location: Location
    clip: Clip | None  # None where the user's own dataset class finds the audio

    @classmethod
    def of(cls, corpus: Corpus[SpeechDataset], item_id: int) -> "Origin":
        dataset, row = corpus.find(item_id)
        return cls(dataset.location(row), dataset.clip(row))

    def values(self) -> dict[str, object]:
        """Return its fields for JSON. Audio within an archive also has a range of bytes."""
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
    """Utterances go by their ids in the corpus."""

    def __init__(self, transcripts: Mapping[int, Transcript]) -> None:
        self.transcripts = transcripts
        self.errors = {
            "cer": {item_id: character_errors([each]) for item_id, each in transcripts.items()},
            "wer": {item_id: word_errors([each]) for item_id, each in transcripts.items()},
        }

    def total(self, rate: str, ids: Iterable[int] | None = None) -> Errors:
        if ids is None:
            ids = self.transcripts
        return sum((self.errors[rate][item_id] for item_id in ids), Errors())

    def worst(self, count: int) -> list[int]:
        return _largest({item_id: errors.total for item_id, errors in self.errors["cer"].items()}, count)

    def better_than(self, other: "Evaluation", rate: str, count: int) -> list[int]:
        """The utterances on which it saves the most errors."""
        ours = self.errors[rate]
        theirs = other.errors[rate]
        return _largest({item_id: theirs[item_id].total - ours[item_id].total for item_id in ours}, count)

    def confusions(self, count: int) -> list[tuple[Pair, int]]:
        pairs: Counter[Pair] = Counter()
        for transcript in self.transcripts.values():
            pairs.update(line_up(transcript.reference, transcript.hypothesis))
        return [(pair, times) for pair, times in pairs.most_common() if pair.said != pair.heard][:count]


def _largest(values: Mapping[int, int], count: int) -> list[int]:
    """Of those over zero."""
    above_zero = [item_id for item_id, value in values.items() if value > 0]
    return heapq.nlargest(count, above_zero, key=values.__getitem__)
