"""Sorts a corpus's utterances into groups, by one of their fields or by their duration."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

from ds_train.data.corpus import Corpus
from ds_train.speech.audio.reading import FRAMES_PER_SECOND
from ds_train.speech.corpus import languages
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import unknown_name

DURATION = "duration"

_NOT_STATED = "(not stated)"
_EDGES_SECONDS = (0, 1, 2, 3, 5, 10, 20, 30)
_NAMES_FOR_SPEAKER = ("speaker", "speaker_id", "spk", "spk_id", "client_id")  # the last is Common Voice's

Groups = dict[str, list[int]]  # the ids under each label


def group(corpus: Corpus[SpeechDataset], field: str) -> Groups:
    """Durations come in their order. Letter case matters neither in a field's name nor in its values."""
    if _plain(field) == DURATION:
        return _by_duration(corpus)

    groups: Groups = defaultdict(list)
    first_spelling: dict[str, str] = {}
    known = {DURATION}
    for item_id in corpus.usable_ids().tolist():
        dataset, row = corpus.find(item_id)
        fields = dataset.index.fields(row)
        known.update(fields)
        value = " ".join(_value_of(_plain(field), fields).split()) or _NOT_STATED
        groups[first_spelling.setdefault(value.casefold(), value)].append(item_id)
    if groups.keys() == {_NOT_STATED}:
        raise unknown_name("--by", field, known - {field})
    return dict(groups)


def _by_duration(corpus: Corpus[SpeechDataset]) -> Groups:
    by_bin: dict[int, list[int]] = defaultdict(list)
    for item_id in corpus.usable_ids().tolist():
        dataset, row = corpus.find(item_id)
        seconds = dataset.index.audio_len[row] / FRAMES_PER_SECOND
        by_bin[bisect_right(_EDGES_SECONDS, seconds)].append(item_id)
    return {_label_of_bin(number): by_bin[number] for number in sorted(by_bin)}


def _label_of_bin(number: int) -> str:
    if number == 0:  # a negative length is one that is not known
        return _NOT_STATED
    if number == len(_EDGES_SECONDS):
        return f"{_EDGES_SECONDS[-1]} s or more"
    return f"{_EDGES_SECONDS[number - 1]} to {_EDGES_SECONDS[number]} s"


def _value_of(field: str, fields: Mapping[str, str]) -> str:
    fields = {_plain(name): value for name, value in fields.items()}
    if field == "language":
        return languages.code_of(languages.stated_in(fields))
    if field == "speaker":
        return next(filter(None, map(fields.get, _NAMES_FOR_SPEAKER)), "")
    return fields.get(field, "")


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())
