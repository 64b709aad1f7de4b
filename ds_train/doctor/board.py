"""Passes messages between ranks through the key-value store, which works even when NCCL and gloo do not."""

import json
import math
import time
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.02
_ALARM = "alarm"


class Board:
    """A message board on which each rank can post one message per topic, and read those of the other ranks."""

    def __init__(self, store: dist.Store, rank: int, ranks: list[int]) -> None:
        self.ranks = ranks
        self._store = store
        self._rank = rank

    def exchange(self, topic: str, note: object, seconds: float = math.inf) -> dict[int, Any]:
        """Post this rank's message on a topic, wait for the others, and return by rank those that come in time."""
        self._store.set(f"{topic}/{self._rank}", json.dumps(note))
        deadline = time.monotonic() + seconds
        keys = {rank: f"{topic}/{rank}" for rank in self.ranks}
        while not self._store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return {rank: json.loads(self._store.get(key)) for rank, key in keys.items() if self._store.check([key])}

    def raise_alarm(self) -> None:
        """Tell all ranks that a check has failed, so that they stop."""
        self._store.set(_ALARM, "raised")

    def has_alarm(self) -> bool:
        """Return whether any rank has reported a failed check."""
        return self._store.check([_ALARM])
