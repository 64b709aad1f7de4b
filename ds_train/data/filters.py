"""Applies the recipe's limits on length, and finds the rows that each limit leaves out."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ds_train.config.settings import DataSettings
from ds_train.data.dataset import Filter
from ds_train.data.plan import BUFFER_SAMPLERS

# `max_token_length` is applied twice, with two defaults: when a manifest is read, and by the sampler.
_DEFAULT_MAX_TOTAL_LENGTH = 2200
_DEFAULT_MAX_SAMPLER_LENGTH = 2048


class Limit(NamedTuple):
    """A minimum or maximum length from the settings, and the lengths that it applies to."""

    side: Literal["under", "over"]  # rows on this side of the limit are left out
    setting: str
    value: float
    lengths: np.ndarray

    def excludes(self) -> np.ndarray:
        """Return a boolean mask of the rows that this limit leaves out."""
        if self.side == "under":
            return self.lengths < self.value
        return self.lengths > self.value


def length_filters(
    settings: DataSettings, source_len: np.ndarray, target_len: np.ndarray, reader_filters: list[Filter] | None = None
) -> list[Filter]:
    """Return a `Filter` (a reason and row numbers) for each of the recipe's length limits that leaves out rows.

    A manifest reader that applies its own limits passes them as `reader_filters`, and only the sampler's limit is added
    to them.
    """
    limits = []
    if reader_filters is None:
        limits += _manifest_limits(settings, source_len, target_len)
    if settings.batch_sampler in BUFFER_SAMPLERS:
        limits.append(_sampler_limit(settings, source_len))
    return filters_for(limits, source_len, reader_filters or [])


def filters_for(limits: list[Limit], source_len: np.ndarray, earlier: Sequence[Filter] = ()) -> list[Filter]:
    """Return the `earlier` filters, followed by a `Filter` for each limit that excludes further rows.

    A row is listed only under the first limit that excludes it. Rows of unknown (negative) length pass every limit.
    """
    remaining = source_len >= 0  # an item of unknown length is unreadable, and is listed as such when it is loaded
    filters = list(earlier)
    for each in earlier:
        remaining[each.rows] = False
    for limit in limits:
        excluded = remaining & limit.excludes()
        if excluded.any():
            reason = f"{limit.side} dataset_conf.{limit.setting}={limit.value:g}"
            filters.append(Filter(reason, np.flatnonzero(excluded)))
            remaining &= ~excluded
    return filters


def _manifest_limits(settings: DataSettings, source_len: np.ndarray, target_len: np.ndarray) -> list[Limit]:
    """Return the limits on audio, transcript and total length that FunASR applies when it reads a manifest."""
    max_total_length = settings.max_token_length or _DEFAULT_MAX_TOTAL_LENGTH
    return [
        Limit("under", "min_source_length", settings.min_source_length, source_len),
        Limit("over", "max_source_length", settings.max_source_length, source_len),
        Limit("under", "min_target_length", settings.min_target_length, target_len),
        Limit("over", "max_target_length", settings.max_target_length, target_len),
        Limit("over", "max_token_length", max_total_length, source_len + target_len),
    ]


def _sampler_limit(settings: DataSettings, source_len: np.ndarray) -> Limit:
    """Return the limit on audio length that FunASR's `BatchSampler` applies."""
    if settings.batch_type == "example":
        scaled_lengths = source_len / settings.length_scale_source
        return Limit("over", "max_token_length", settings.max_token_length or math.inf, scaled_lengths)
    return Limit("over", "max_token_length", settings.max_token_length or _DEFAULT_MAX_SAMPLER_LENGTH, source_len)
