"""Turns an utterance into a line of FunASR's JSON lines, which reads back as the same utterance."""

import os
from typing import Any

from ds_train.speech.audio.clips import is_url
from ds_train.speech.corpus.formats.json_lines import BYTE_RANGE
from ds_train.speech.corpus.rows.clip_columns import time_and_channel_keys
from ds_train.speech.corpus.source import Utterance

LABELLED_BY_A_MODEL = {"labelled_by": "model"}  # the field of an utterance whose text `ds-train prepare` wrote


def is_labelled_by_a_model(utterance: Utterance) -> bool:
    """Return whether a model wrote the utterance's text."""
    return LABELLED_BY_A_MODEL.items() <= utterance.fields.items()


def as_row(utterance: Utterance) -> dict[str, Any]:
    """Return the utterance as a JSON object. Its path becomes absolute, so a relative one must have been resolved."""
    clip = utterance.clip
    source = clip.path if is_url(clip.path) else os.path.abspath(clip.path)  # noqa: PTH100  (links stay as they are)
    row: dict[str, Any] = {"key": utterance.key, "source": source, "target": utterance.text}
    if clip.start or clip.end is not None:
        row |= {"start": clip.start, "end": -1 if clip.end is None else clip.end}
    if clip.channel is not None:
        row["channel"] = clip.channel
    if clip.size is not None:
        row[BYTE_RANGE] = [clip.offset, clip.size]
    if utterance.frames:
        row |= {"source_len": utterance.frames, "target_len": utterance.text_length}
    # The corpus's own times and channels are in the clip already, and must not be applied again.
    applied = time_and_channel_keys(tuple(utterance.fields))
    return row | {name: value for name, value in utterance.fields.items() if name not in applied and name not in row}
