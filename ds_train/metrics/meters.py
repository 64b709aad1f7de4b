"""Smoothed values, and a logger of them for any loop."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import timedelta
from typing import SupportsFloat, TypeVar

from ds_train import distributed
from ds_train.metrics.memory import memory_use

T = TypeVar("T")


class SmoothedValue:
    """A series of numbers: statistics of the last `window_size`, and the mean of all. NaN while it is empty."""

    def __init__(self, window_size: int = 20, fmt: str = "{median:.4f} ({global_avg:.4f})") -> None:
        self.fmt = fmt
        self.total = 0.0
        self.count = 0.0
        self._window: deque[float] = deque(maxlen=window_size)
        self._shared = (0.0, 0.0)

    def update(self, value: SupportsFloat, n: float = 1) -> None:
        """Add a value that stands for `n` items."""
        self._window.append(float(value))
        self.total += self._window[-1] * n
        self.count += n

    def synchronize_between_processes(self) -> None:
        """Make `total`, `count` and `global_avg` those of all ranks. The window stays this rank's."""
        total, count = self._shared  # what an earlier call summed must not be summed again
        parts = distributed.gather((self.total - total, self.count - count))
        self.total = total + sum(part[0] for part in parts)
        self.count = count + sum(part[1] for part in parts)
        self._shared = (self.total, self.count)

    @property
    def value(self) -> float:
        return self._window[-1] if self._window else math.nan

    @property
    def median(self) -> float:
        return statistics.median(self._window) if self._window else math.nan

    @property
    def avg(self) -> float:
        return sum(self._window) / len(self._window) if self._window else math.nan

    @property
    def max(self) -> float:
        return max(self._window, default=math.nan)

    @property
    def global_avg(self) -> float:
        return self.total / self.count if self.count else math.nan

    def __str__(self) -> str:
        return self.fmt.format(
            value=self.value, median=self.median, avg=self.avg, max=self.max, global_avg=self.global_avg
        )


class MetricLogger:
    """Named `SmoothedValue`s. Lines go to `emit`, on rank 0."""

    def __init__(self, delimiter: str = "  ", emit: Callable[[str], object] | None = None) -> None:
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self._delimiter = delimiter
        self._emit = emit or print

    def update(self, **values: SupportsFloat | None) -> None:
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Ranks may hold different meters."""
        for name in sorted({name for names in distributed.gather(list(self.meters)) for name in names}):
            self.meters[name].synchronize_between_processes()

    def __str__(self) -> str:
        return self._delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def log_every(self, iterable: Iterable[T], interval: int, header: str = "") -> Iterator[T]:
        """Yield the items, with a line after every `interval` of them. Without a length there is no ETA."""
        total = length_of(iterable)
        step_time, data_time = SmoothedValue(fmt="{avg:.4f}"), SmoothedValue(fmt="{avg:.4f}")
        began = asked = time.perf_counter()
        for done, item in enumerate(iterable, start=1):
            data_time.update(time.perf_counter() - asked)
            yield item
            step_time.update(time.perf_counter() - asked)
            if done % interval == 0 or done == total:
                eta = f"eta: {clock(step_time.global_avg * (total - done))}" if total else ""
                place = f"[{done}/{total or '?'}]"
                self._line(header, place, eta, str(self), f"time: {step_time}", f"data: {data_time}", str(memory_use()))
            asked = time.perf_counter()
        self._line(header, f"total time: {clock(time.perf_counter() - began)}")

    def _line(self, *parts: str) -> None:
        if distributed.is_master():
            self._emit(self._delimiter.join(filter(None, parts)))


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if math.isfinite(seconds) else "?"


def length_of(iterable: Iterable[T]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except TypeError:  # a DataLoader over an IterableDataset
        return None
