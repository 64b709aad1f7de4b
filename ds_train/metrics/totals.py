"""Weighted means of the model's stats, over batches and over ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ds_train import distributed


@dataclass(frozen=True)
class Totals:
    """Σ weight * value and Σ weight for each stat. A stat that a batch lacks takes no weight from it."""

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        sums = dict(self.sums)
        for name, (total, weight) in other.sums.items():
            earlier = sums.get(name, (0.0, 0.0))
            sums[name] = (earlier[0] + total, earlier[1] + weight)
        return Totals(sums)

    def means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight > 0}


class Tally:
    """One rank's totals, kept on the device until they are reduced."""

    def __init__(self, device: torch.device) -> None:
        self.zero = torch.zeros(2, dtype=torch.float64, device=device)
        self.sums: dict[str, torch.Tensor] = {}

    def add(self, stats: Mapping[str, torch.Tensor], weight: torch.Tensor) -> None:
        """Values that are not finite are left out, so that one batch cannot erase a mean."""
        values = torch.stack(list(stats.values()))
        rows = torch.stack([values * weight, weight.expand_as(values)], dim=1)
        rows = rows.where(rows[:, :1].isfinite(), 0.0)
        for name, row in zip(stats, rows, strict=True):
            self.sums[name] = self.sums[name] + row if name in self.sums else row


@dataclass(frozen=True)
class Reduced:
    mine: Totals
    everyone: Totals
    counts: list[float]  # summed over ranks


class Reducer:
    """Sums tallies and counts in one all-reduce, and reads the result on the host once.

    Ranks may report different stats, so they travel in an agreed order, which grows when a rank has a new one.
    """

    def __init__(self) -> None:
        self._names: list[str] = []

    def reduce(self, tally: Tally, counts: torch.Tensor) -> Reduced:
        news = [name for name in tally.sums if name not in self._names]
        has_news = tally.zero[:1] + len(news)
        local = torch.cat([has_news, counts, *(tally.sums.get(name, tally.zero) for name in self._names)])
        mine, summed = torch.stack([local, distributed.all_reduce_sum(local)]).tolist()
        if summed[0]:
            self._names += dict.fromkeys(name for names in distributed.gather(news) for name in names)
            return self.reduce(tally, counts)
        first = 1 + len(counts)
        return Reduced(self._totals(mine[first:]), self._totals(summed[first:]), summed[1:first])

    def _totals(self, values: list[float]) -> Totals:
        return Totals(dict(zip(self._names, zip(values[::2], values[1::2], strict=True), strict=True)))
