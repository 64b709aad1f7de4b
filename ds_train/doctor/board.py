"""Notes between ranks. They go through the store, so they arrive also when no back end works."""

import json
import math
import time
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.02
_ALARM = "alarm"


class Board:
    """Where each of the ranks that have arrived can leave one note on a topic, and read the others'."""

    def __init__(self, store: dist.Store, rank: int, ranks: list[int]) -> None:
        self.ranks = ranks
        self._store = store
        self._rank = rank

    def exchange(self, topic: str, note: object, seconds: float = math.inf) -> dict[int, Any]:
        """Leave this rank's note. Return, by rank, all those that come in time."""
        self._store.set(f"{topic}/{self._rank}", json.dumps(note))
        deadline = time.monotonic() + seconds
        keys = {rank: f"{topic}/{rank}" for rank in self.ranks}
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return {rank: json.loads(self._store.get(key)) for rank, key in keys.items() if self._store.check([key])}

    def raise_alarm(self) -> None:
        self._store.set(_ALARM, "raised")

    def has_alarm(self) -> bool:
        return self._store.check([_ALARM])
