"""The key-value store through which the ranks find each other."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from ds_train.errors import RunError
from ds_train.placement import Placement

_POLL_SECONDS = 0.02


def open_store(placement: Placement, timeout: timedelta) -> dist.Store:
    """`timeout` is for the other ranks to come."""
    if placement.world_size == 1:
        return dist.HashStore()  # it needs no port, so any number of single processes can run side by side
    store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.world_size, timeout=timeout))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return dist.PrefixStore("ds_train", store)

    # torchrun's store outlives the ranks. After a restart it still holds the addresses of the dead ones, so each
    # attempt gets keys of its own. torchrun's count of restarts cannot name them: it can differ between nodes.
    if placement.rank == 0:
        attempt = _announce_attempt(store, placement.world_size, timeout)
    else:
        attempt = _ask_for_attempt(store, placement.rank)
    return dist.PrefixStore(attempt, store)


def _ask_for_attempt(store: dist.Store, rank: int) -> str:
    """The answer comes under a key that is new, so it cannot be left over from an earlier attempt."""
    reply_key = f"ds_train/{uuid.uuid4().hex}"
    store.set(f"ds_train/question/{rank}", reply_key)
    attempt = store.get(reply_key).decode()
    store.set(f"{attempt}/joined/{rank}", "yes")
    return attempt


def _announce_attempt(store: dist.Store, world_size: int, timeout: timedelta) -> str:
    """A question may be a dead rank's, so each is answered again until its rank has joined."""
    attempt = f"ds_train/{uuid.uuid4().hex}"
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, world_size))
    while absent:
        if time.monotonic() > deadline:
            raise RunError(f"rank {absent[0]} did not join the job within {timeout}")
        for rank in absent:
            reply_key = store.get(f"ds_train/question/{rank}").decode()
            store.set(reply_key, attempt)
        time.sleep(_POLL_SECONDS)
        absent = [rank for rank in absent if not store.check([f"{attempt}/joined/{rank}"])]
    return attempt
