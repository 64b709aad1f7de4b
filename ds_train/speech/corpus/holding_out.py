"""Chooses the validation utterances for `valid_data_set_list=auto`.

Utterances are held out in whole groups, such as speakers. A hash of a group's name decides its side, so adding other
groups does not move it. The bounds take the groups in the order of that hash too.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ds_train.data.seeds import derive_seed
from ds_train.speech.audio.clips import default_key
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.notes import plain_name
from ds_train.speech.corpus.source import Utterance
from ds_train.speech.corpus.writing import is_labelled_by_a_model
from ds_train.utils.errors import UserError

SHARE = 0.05
FEWEST_UTTERANCES = 5
MOST_UTTERANCES = 5000
LARGEST_SHARE = 0.35

_SPEAKER_FIELDS = ("speaker", "speakerid", "speakername", "spk", "spkid", "clientid")
_HASH_RANGE = 2**32


class Split(NamedTuple):
    """The rows of one training set that are trained on, and those that are held out."""

    training: np.ndarray
    validation: np.ndarray
    unit: str  # what was kept together, such as "speaker"
    groups_held_out: int
    groups: int


def hold_out(indexes: Sequence[ManifestIndex]) -> list[Split]:
    """Split each training set. Raise a UserError if none is large enough, or if one has nothing left to train on.

    If a held-out speaker or recording is in another set too, or a clip is listed twice, it is not trained on there.
    """
    splits = [_split(index) for index in indexes]
    if not any(len(split.validation) for split in splits):
        raise UserError(
            f"valid_data_set_list=auto: {indexes[0].path} is too small to hold a part out. If it is one long "
            "recording, cut it with `ds-train prepare`."
        )
    held_out = {
        mark
        for index, split in zip(indexes, splits, strict=True)
        for row in split.validation
        for unit, mark in _marks(index, row)
        if unit in ("clip", split.unit)
    }
    for number, (index, split) in enumerate(zip(indexes, splits, strict=True)):
        rows = [row for row in split.training if held_out.isdisjoint(mark for _, mark in _marks(index, row))]
        if not rows:
            raise UserError(f"valid_data_set_list=auto would hold out all of {index.path}. Give a validation set.")
        splits[number] = split._replace(training=np.array(rows))
    return splits


def _split(index: ManifestIndex) -> Split:
    """Split one set by the widest unit that keeps within the bounds. A set that is too small is all trained on."""
    # A model's own labels would only show how much the tuned one agrees with it.
    is_by_a_model = np.array([is_labelled_by_a_model(index[row]) for row in range(len(index))])
    rows = np.flatnonzero(~is_by_a_model | is_by_a_model.all())
    for unit, name_of in _UNITS:
        if unit == "speaker" and not any(map(_names_speakers, _column_names(index))):
            continue
        names = [name_of(index[row]) for row in rows.tolist()]
        if chosen := _choose(names, index.source_len[rows].clip(min=1).tolist()):
            held_out = rows[[name in chosen for name in names]]
            return Split(np.setdiff1d(np.arange(len(index)), held_out), held_out, unit, len(chosen), len(set(names)))
    return Split(np.arange(len(index)), np.arange(0), "", 0, 0)


def _choose(names: Sequence[str], lengths: Sequence[int]) -> set[str]:
    """Return the groups to hold out, given each utterance's group and length, or none if the bounds forbid it."""
    sizes = Counter(names)
    frames: Counter[str] = Counter()
    for name, length in zip(names, lengths, strict=True):
        frames[name] += length
    fewest = min(FEWEST_UTTERANCES, max(1, len(names) // 10))
    frames_left = LARGEST_SHARE * frames.total()
    chosen = set()
    count = 0
    for number, name in sorted((derive_seed("held out", name), name) for name in sizes):
        if count >= (MOST_UTTERANCES if number < SHARE * _HASH_RANGE else fewest):
            break
        if frames[name] <= frames_left:
            chosen.add(name)
            count += sizes[name]
            frames_left -= frames[name]
    return chosen if count >= fewest else set()


def _column_names(index: ManifestIndex) -> set[str]:
    """Return the names of the corpus's columns, and of the fields that its first utterance has."""
    return {name for columns in index.columns for name in columns} | index.fields(0).keys()


def _names_speakers(field: str) -> bool:
    return plain_name(field).replace("_", "") in _SPEAKER_FIELDS


def _speaker(utterance: Utterance) -> str:
    """Return the speaker's name in lower case, or "" if it is not known."""
    names = (value for field, value in utterance.fields.items() if _names_speakers(field))
    return next(names, "").strip().casefold()


def _recording(utterance: Utterance) -> str:
    """Return a name for the recording that stays the same when the corpus moves."""
    clip = utterance.clip
    is_in_an_archive = clip.size is not None or ".ark:" in clip.path
    return utterance.key if is_in_an_archive else default_key(clip.path)


def _recording_in_folder(utterance: Utterance) -> str:
    """Return the recording's name with its folder's, for a corpus in which all files have the same name."""
    return f"{Path(utterance.clip.path).parent.name}/{_recording(utterance)}"


def _minute(utterance: Utterance) -> str:
    """Return a name for the minute of the recording in which the utterance starts."""
    return f"{_recording_in_folder(utterance)} {int(utterance.clip.start // 60)}"


def _marks(index: ManifestIndex, row: int) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yield what identifies a row's clip, its recording and its speaker in any set, each with its unit."""
    clip = index.clip(row)
    recording = (os.path.abspath(clip.path), clip.offset)  # noqa: PTH100  (`resolve` would access the disk each time)
    yield "clip", (*recording, clip.channel, clip.start)
    yield "recording", recording
    if speaker := _speaker(index[row]):
        yield "speaker", (speaker,)


_UNITS: list[tuple[str, Callable[[Utterance], str]]] = [
    ("speaker", lambda utterance: _speaker(utterance) or f"/{_recording(utterance)}"),
    ("recording", _recording),
    ("recording", _recording_in_folder),
    ("minute", _minute),
]
