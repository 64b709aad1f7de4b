"""Measures and formats this process's memory use."""

import resource
import sys
from dataclasses import dataclass

import psutil
import torch

GB = 2**30
_MB = 2**20
_KB = 2**10


@dataclass(frozen=True)
class MemoryUse:
    """This process's memory use in bytes. The device's figures are None on CPU."""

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
    """Measure this process's current and peak memory use, on the host and on its GPU."""
    host = psutil.Process().memory_info().rss
    host_peak = max(host, _peak_resident_bytes())
    if not torch.cuda.is_initialized():
        return MemoryUse(host, host_peak)
    return MemoryUse(host, host_peak, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())


def _peak_resident_bytes() -> int:
    """Return the most RAM that this process has used so far, in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts in bytes, and Linux in kilobytes.
    if sys.platform == "darwin":
        return peak
    return peak * _KB


def size(count: float) -> str:
    """Format a number of bytes as text, such as "1.5 GB" or "20.0 MB"."""
    if count >= GB:
        return f"{count / GB:.1f} GB"
    return f"{count / _MB:.1f} MB"
