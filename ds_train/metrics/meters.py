"""Meters for any training loop: smoothed values, and a logger that prints them."""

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
    """Tracks a series of numbers, such as a loss, and gives smoothed values of it.

    `median`, `avg` and `max` cover the last `window_size` values, and `global_avg` covers all values. Each is NaN while
    the series is empty.

    Args:
        window_size: How many of the latest values to keep.
        fmt: The format for `str()`. It may use the fields `value`, `median`, `avg`, `max` and `global_avg`.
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
        """Add a value to the series.

        Args:
            value: A number, or a tensor with one element.
            n: The value's weight in `global_avg`, such as the batch size.
        """
        number = float(value)
        self._window.append(number)
        self.total += number * n
        self.count += n

    def synchronize_between_processes(self) -> None:
        """Sum `total` and `count` over all ranks, so that `global_avg` covers them all.

        The window still holds only this rank's values. All ranks must call it.
        """
        # Sum only what was added since the last call, or earlier values would count once for each rank.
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
        """The median of the last `window_size` values."""
        if not self._window:
            return math.nan
        return statistics.median(self._window)

    @property
    def avg(self) -> float:
        """The unweighted mean of the last `window_size` values."""
        if not self._window:
            return math.nan
        return sum(self._window) / len(self._window)

    @property
    def max(self) -> float:
        """The largest of the last `window_size` values."""
        return max(self._window, default=math.nan)

    @property
    def global_avg(self) -> float:
        """The weighted mean of all values so far."""
        if not self.count:
            return math.nan
        return self.total / self.count

    def __str__(self) -> str:
        return self.fmt.format(
            value=self.value, median=self.median, avg=self.avg, max=self.max, global_avg=self.global_avg
        )


class MetricLogger:
    """Holds a `SmoothedValue` for each name, and prints progress lines about them on rank 0.

    Args:
        delimiter: The text between the fields of a line.
        emit: The function that is given each line. The default is `print`.
    """

    def __init__(self, delimiter: str = "  ", emit: Callable[[str], object] | None = None) -> None:
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self._delimiter = delimiter
        self._emit = emit or print

    def update(self, **values: SupportsFloat | None) -> None:
        """Add each value to the meter of its name, which is created if it is new.

        Args:
            **values: Numbers, or tensors with one element. None is skipped.
        """
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Register a meter, for example one with its own window size or format.

        Args:
            name: The name under which the meter is updated and printed.
            meter: The meter. It replaces any other of that name.
        """
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Sum the totals and counts of every meter over all ranks. All ranks must call it."""
        # Ranks may hold different meters, but all must enter the same collectives in the same order.
        names: set[str] = set()
        for rank_names in distributed.all_gather_object(list(self.meters)):
            names.update(rank_names)
        for name in sorted(names):
            self.meters[name].synchronize_between_processes()

    def __str__(self) -> str:
        return self._delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def log_every(self, iterable: Iterable[T], interval: int, header: str = "") -> Iterator[T]:
        """Iterate over `iterable`, and print the meters, the timings and the memory use at intervals.

        Args:
            iterable: The items, such as a DataLoader. If it has no length, the lines have no ETA.
            interval: Print a line after this many items, and after the last one if the length is known.
            header: The text that starts each line.

        Yields:
            The items of `iterable`, unchanged.
        """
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
        """Join the parts that are not empty, and print them on rank 0."""
        if distributed.is_master():
            self._emit(self._delimiter.join(part for part in parts if part))


def length_of(iterable: Iterable[T]) -> int | None:
    """Return the number of items, or None if the iterable has no length."""
    if not isinstance(iterable, Sized):
        return None
    try:
        return len(iterable)
    except TypeError:  # a DataLoader over an IterableDataset
        return None
