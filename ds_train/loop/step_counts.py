"""What the ranks tell each other in every step, in the same all-reduce as the stats."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ds_train import distributed
from ds_train.data.batches import StepBatches
from ds_train.engine.engine import Engine
from ds_train.model.host_copies import upload


class StepFlags(NamedTuple):
    """Things that one rank notices by itself, and on which all ranks must act at the same step."""

    interrupted: bool  # Ctrl-C
    terminated: bool  # another signal, or the launcher's death
    out_of_time: bool  # `max_hours` has passed
    save_committed: bool  # rank 0 has finished a save in the background
    compiling_failed: bool


@dataclass(frozen=True)
class StepCounts:
    """Sums over all ranks, and so the same on each."""

    weight: float
    gradient_norm: float  # at stage 0, as the engine measured it
    items: int
    length: int
    unreadable: int
    layer_checksums: float
    squared_layer_checksums: float
    out_of_memory: bool  # on any rank
    has_late_gradients: bool
    flags: StepFlags  # each true if it was on any rank

    @staticmethod
    def pack(
        step: StepBatches, weight: torch.Tensor, engine: Engine, flags: StepFlags, *, out_of_memory: bool
    ) -> torch.Tensor:
        """This rank's counts as a vector, in the order of the fields. The weight never leaves the device."""
        real_batches = [batch for batch in step.batches if not batch.is_dummy]
        items = sum(len(batch.keys) for batch in real_batches)
        length = sum(batch.length for batch in real_batches)
        checksum = engine.layer_order.take_checksum()
        counts = [items, length, len(step.unreadable), checksum, checksum**2]
        norm = torch.zeros_like(weight)
        if engine.config.stage == 0 and distributed.is_master():  # all ranks hold the same gradient
            norm = engine.measure_gradient().double()
        on_host = torch.tensor([*counts, out_of_memory, engine.has_late_gradients, *flags], dtype=torch.float64)
        return torch.cat([weight[None], norm[None], upload(on_host, weight.device)])

    @classmethod
    def unpack(cls, sums: list[float]) -> "StepCounts":
        weight, norm, items, length, unreadable, checksums, squared_checksums, *flag_counts = sums
        out_of_memory, has_late_gradients, *flags = (count > 0 for count in flag_counts)
        counts = (int(items), int(length), int(unreadable))
        return cls(
            weight, norm, *counts, checksums, squared_checksums, out_of_memory, has_late_gradients, StepFlags(*flags)
        )
