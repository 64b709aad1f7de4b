"""How much memory this process uses."""

import resource
import sys
from dataclasses import dataclass

import psutil
import torch

GB = 2**30


@dataclass(frozen=True)
class MemoryUse:
    """In bytes. The device's figures are None on CPU."""

    host: int
    host_peak: int
    device: int | None = None
    device_peak: int | None = None

    def __str__(self) -> str:
        text = f"memory: host {self.host / GB:.2f} GB (peak {self.host_peak / GB:.2f})"
        if self.device is not None and self.device_peak is not None:
            text += f", device {self.device / GB:.2f} GB (peak {self.device_peak / GB:.2f})"
        return text


def memory_use() -> MemoryUse:
    host = psutil.Process().memory_info().rss
    peak = max(host, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    if not torch.cuda.is_initialized():
        return MemoryUse(host, peak)
    return MemoryUse(host, peak, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())


def size(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / GB:.1f} GB" if count >= GB else f"{count / 2**20:.1f} MB"
