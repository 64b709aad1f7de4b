"""Weighted means of the model's stats, over batches and over ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ds_train import distributed


@dataclass(frozen=True)
class Totals:
    """Σ weight * value and Σ weight for each stat, on the host. A batch adds weight only to the stats it reports."""

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        sums = dict(self.sums)
        for name, (total, weight) in other.sums.items():
            earlier_total, earlier_weight = sums.get(name, (0.0, 0.0))
            sums[name] = (earlier_total + total, earlier_weight + weight)
        return Totals(sums)

    def means(self) -> dict[str, float]:
        """Return the weighted mean of each stat whose weight is above zero."""
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight > 0}


class DeviceTotals:
    """One rank's running totals. They stay on the device, so that adding a batch needs no host synchronization."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sums: dict[str, torch.Tensor] = {}  # each holds Σ weight * value, then Σ weight

    def add(self, stats: Mapping[str, torch.Tensor], weight: torch.Tensor) -> None:
        """Add one batch's stats to the sums, weighted by the batch's loss weight. Skip values that are not finite."""
        values = torch.stack(list(stats.values()))
        pairs = torch.stack([values * weight, weight.expand_as(values)], dim=1)
        # Leave out NaN and infinity, so that one bad batch does not ruin the mean.
        pairs = pairs.where(pairs[:, :1].isfinite(), 0.0)
        for name, pair in zip(stats, pairs, strict=True):
            if name in self.sums:
                self.sums[name] = self.sums[name] + pair
            else:
                self.sums[name] = pair


@dataclass(frozen=True)
class Reduced:
    """The result of `TotalsReducer.all_reduce`."""

    this_rank: Totals
    all_ranks: Totals
    counts: list[float]  # summed over ranks


class TotalsReducer:
    """Sums totals and other counts over ranks in one all-reduce, and copies the result to the host once.

    Ranks may report different stats. So the ranks keep a shared list of names, which fixes the order of the values, and
    extend it when any rank reports a new stat.
    """

    def __init__(self) -> None:
        self._names: list[str] = []

    def all_reduce(self, totals: DeviceTotals, counts: torch.Tensor) -> Reduced:
        """Sum `totals` and the vector `counts` over all ranks, and return both sums with this rank's own totals.

        `counts` must be float64 and on the device. All ranks must call it.
        """
        new_names = [name for name in totals.sums if name not in self._names]
        no_value = torch.zeros(2, dtype=torch.float64, device=totals.device)
        pairs = [totals.sums.get(name, no_value) for name in self._names]
        new_name_count = no_value[:1] + len(new_names)

        packed = torch.cat([new_name_count, counts, *pairs])
        local, summed = torch.stack([packed, distributed.all_reduce_sum(packed)]).tolist()
        if summed[0] > 0:
            self._share_new_names(new_names)
            return self.all_reduce(totals, counts)

        first_pair = 1 + len(counts)
        return Reduced(
            this_rank=self._unpack(local[first_pair:]),
            all_ranks=self._unpack(summed[first_pair:]),
            counts=summed[1:first_pair],
        )

    def _share_new_names(self, new_names: list[str]) -> None:
        """Add every rank's new stat names to the shared list, in the same order on each rank.

        All ranks must call it.
        """
        for name in distributed.all_gather_lists(new_names):
            if name not in self._names:
                self._names.append(name)

    def _unpack(self, values: list[float]) -> Totals:
        """Convert a flat list of (sum, weight) pairs, in the order of the shared names, to `Totals`."""
        pairs = zip(values[::2], values[1::2], strict=True)
        return Totals(dict(zip(self._names, pairs, strict=True)))
