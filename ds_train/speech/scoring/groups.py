"""Sorts a corpus's utterances into groups, by one of their fields or by their duration."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

from ds_train.data.corpus import Corpus
from ds_train.speech.audio.reading import FRAMES_PER_SECOND
from ds_train.speech.corpus import languages
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import unknown_name_error

DURATION = "duration"

_NOT_STATED = "(not stated)"
_EDGES_SECONDS = (0, 1, 2, 3, 5, 10, 20, 30)
_NAMES_FOR_SPEAKER = ("speaker", "speaker_id", "spk", "spk_id", "client_id")  # the last is Common Voice's

Groups = dict[str, list[int]]  # the ids under each label


def group(corpus: Corpus[SpeechDataset], field: str) -> Groups:
    """Group the usable utterances by the value of a field, or by duration. Return the ids under each label.

    Case is ignored in the field's name and in its values. Raise a UserError if no utterance has the field.
    """
    if _normalize_name(field) == DURATION:
        return _by_duration(corpus)

    groups: Groups = defaultdict(list)
    first_spelling: dict[str, str] = {}
    known = {DURATION}
    for item_id in corpus.usable_ids().tolist():
        dataset, row = corpus.find(item_id)
        fields = dataset.index.fields(row)
        known.update(fields)
        value = " ".join(_value_of(_normalize_name(field), fields).split()) or _NOT_STATED
        groups[first_spelling.setdefault(value.casefold(), value)].append(item_id)
    if groups.keys() == {_NOT_STATED}:
        raise unknown_name_error("--by", field, known - {field})
    return dict(groups)


def _by_duration(corpus: Corpus[SpeechDataset]) -> Groups:
    """Group the usable utterances into bins of duration, shortest first."""
    by_bin: dict[int, list[int]] = defaultdict(list)
    for item_id in corpus.usable_ids().tolist():
        dataset, row = corpus.find(item_id)
        seconds = dataset.index.audio_len[row] / FRAMES_PER_SECOND
        by_bin[bisect_right(_EDGES_SECONDS, seconds)].append(item_id)
    return {_label_of_bin(number): by_bin[number] for number in sorted(by_bin)}


def _label_of_bin(number: int) -> str:
    """Return the label of a duration bin, such as "3 to 5 s"."""
    if number == 0:  # an unknown length is negative
        return _NOT_STATED
    if number == len(_EDGES_SECONDS):
        return f"{_EDGES_SECONDS[-1]} s or more"
    return f"{_EDGES_SECONDS[number - 1]} to {_EDGES_SECONDS[number]} s"


def _value_of(field: str, fields: Mapping[str, str]) -> str:
    """Return an utterance's value of a field, or "".

    The speaker and the language are found under any of their usual names, and a language is returned as its code.
    """
    fields = {_normalize_name(name): value for name, value in fields.items()}
    if field == "language":
        return languages.code_of(languages.stated_in(fields))
    if field == "speaker":
        return next(filter(None, map(fields.get, _NAMES_FOR_SPEAKER)), "")
    return fields.get(field, "")


def _normalize_name(name: str) -> str:
    """Normalize a field's name: fold its case, and replace spaces and hyphens with underscores."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())
