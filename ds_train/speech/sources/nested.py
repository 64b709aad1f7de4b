"""Makes columns of the times and channels that lie inside a row's objects, with names such as `meta.start`."""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from ds_train.speech.sources import times
from ds_train.speech.sources.channels import channel_columns
from ds_train.speech.sources.notes import plain_name

DEEPEST = 3


def with_nested_columns(row: dict[str, Any], audio_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the row with those columns added. `audio_names` are the plain names that the audio's key may have."""
    if dict not in map(type, row.values()):
        return row
    added: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            added.update(_columns_in(value, prefix_of(name, audio_names), 1))
    return row | {name: value for name, value in added.items() if name not in row}


def prefix_of(name: str, audio_names: Collection[str]) -> str:
    """Return how the names of an object's columns start. Those beside the audio's path get a usual name."""
    return "audio." if plain_name(name) in audio_names else f"{name}."


@lru_cache(maxsize=1024)
def keys_of_a_clip(keys: tuple[str, ...]) -> list[str]:
    """Find the keys of one object that are named like a time or a channel."""
    names = list(keys)
    found = {*channel_columns(names), *times.unusual_time_names(names), *filter(times.usual_time_name, names)}
    found.update(name for span in times.possible_spans(names) for name in (span.start, span.other))
    return [key for key in keys if key in found]


def _columns_in(values: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    wanted = keys_of_a_clip(tuple(values))
    for key, value in values.items():
        if isinstance(value, dict) and depth < DEEPEST:
            yield from _columns_in(value, f"{prefix}{key}.", depth + 1)
        elif key in wanted and not isinstance(value, dict | list):
            yield prefix + key, value
        elif key in wanted and isinstance(value, list) and len(value) == 1 and channel_columns([key]):
            yield prefix + key, value[0]
