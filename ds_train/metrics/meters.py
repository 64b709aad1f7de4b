"""Smoothed values, and a logger of them for any loop."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import SupportsFloat, TypeVar

from ds_train import distributed
from ds_train.metrics.memory import memory_use
from ds_train.utils.terminal import clock

T = TypeVar("T")


class SmoothedValue:
    """A series of numbers, such as a loss, for the hooks and for users' own loops.

    `median`, `avg` and `max` are of the last `window_size` values, and `global_avg` is of all. Each is NaN while the
    series is empty.
    """

    def __init__(self, window_size: int = 20, fmt: str = "{median:.4f} ({global_avg:.4f})") -> None:
        self.fmt = fmt
        self.total = 0.0
        self.count = 0.0
        self._window: deque[float] = deque(maxlen=window_size)
        # The sums over all ranks, at the last synchronization.
        self._synchronized_total = 0.0
        self._synchronized_count = 0.0

    def update(self, value: SupportsFloat, n: float = 1) -> None:
        """Add a value that stands for `n` items."""
        number = float(value)
        self._window.append(number)
        self.total += number * n
        self.count += n

    def synchronize_between_processes(self) -> None:
        """Make `total`, `count` and `global_avg` those of all ranks. The window stays this rank's."""
        # What an earlier call summed must not be summed again.
        new_total = self.total - self._synchronized_total
        new_count = self.count - self._synchronized_count
        by_rank = distributed.all_gather_object((new_total, new_count))
        self.total = self._synchronized_total + sum(total for total, _ in by_rank)
        self.count = self._synchronized_count + sum(count for _, count in by_rank)
        self._synchronized_total = self.total
        self._synchronized_count = self.count

    @property
    def value(self) -> float:
        """The last value."""
        if not self._window:
            return math.nan
        return self._window[-1]

    @property
    def median(self) -> float:
        if not self._window:
            return math.nan
        return statistics.median(self._window)

    @property
    def avg(self) -> float:
        if not self._window:
            return math.nan
        return sum(self._window) / len(self._window)

    @property
    def max(self) -> float:
        return max(self._window, default=math.nan)

    @property
    def global_avg(self) -> float:
        if not self.count:
            return math.nan
        return self.total / self.count

    def __str__(self) -> str:
        return self.fmt.format(
            value=self.value, median=self.median, avg=self.avg, max=self.max, global_avg=self.global_avg
        )


class MetricLogger:
    """Named `SmoothedValue`s, and progress lines about them for any loop. Lines go to `emit`, on rank 0."""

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
        """Synchronize every meter that any rank has."""
        # Ranks may hold different meters, but all must enter the same collectives in the same order.
        names: set[str] = set()
        for rank_names in distributed.all_gather_object(list(self.meters)):
            names.update(rank_names)
        for name in sorted(names):
            self.meters[name].synchronize_between_processes()

    def __str__(self) -> str:
        return self._delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def log_every(self, iterable: Iterable[T], interval: int, header: str = "") -> Iterator[T]:
        """Yield the items, with a line after every `interval` of them. Without a length there is no ETA."""
        total = length_of(iterable)
        step_time = SmoothedValue(fmt="{avg:.4f}")
        data_time = SmoothedValue(fmt="{avg:.4f}")
        loop_began = time.perf_counter()
        step_began = loop_began
        for done, item in enumerate(iterable, start=1):
            data_time.update(time.perf_counter() - step_began)
            yield item
            step_time.update(time.perf_counter() - step_began)
            if done % interval == 0 or done == total:
                if total:
                    position = f"[{done}/{total}]"
                    eta = f"eta: {clock(step_time.global_avg * (total - done))}"
                else:
                    position = f"[{done}/?]"
                    eta = ""
                self._emit_line(
                    header, position, eta, str(self), f"time: {step_time}", f"data: {data_time}", str(memory_use())
                )
            step_began = time.perf_counter()
        self._emit_line(header, f"total time: {clock(time.perf_counter() - loop_began)}")

    def _emit_line(self, *parts: str) -> None:
        if distributed.is_master():
            self._emit(self._delimiter.join(part for part in parts if part))


def length_of(iterable: Iterable[T]) -> int | None:
    """The number of items, or None if the iterable cannot tell."""
    if not isinstance(iterable, Sized):
        return None
    try:
        return len(iterable)
    except TypeError:  # a DataLoader over an IterableDataset
        return None
