"""Opens the key-value store in which the ranks find each other."""

import json
import os
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from ds_train.utils.errors import RunError
from ds_train.utils.launcher import Placement, master_address

_POLL_SECONDS = 0.02
_CONNECT_SECONDS = 2


@dataclass(frozen=True)
class RollCall:
    """The ranks that did not connect in time, and a store shared by those that did. Without rank 0 there is none."""

    absent: list[int]
    store: dist.Store | None


def open_store(placement: Placement, timeout: timedelta) -> dist.Store:
    """Return the key-value store from which the process group is made. Wait up to `timeout` for the other ranks."""
    if placement.world_size == 1:
        return dist.HashStore()  # it needs no port, so any number of single processes can run side by side
    store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.world_size, timeout=timeout))
    if not _torchrun_hosts_the_store():
        return dist.PrefixStore("ds_train", store)

    roll = _call_roll_in(store, placement, timeout)
    if roll.absent:
        raise RunError(f"rank {roll.absent[0]} did not join the job within {timeout}")
    assert roll.store is not None
    return roll.store


def call_roll(placement: Placement, timeout: timedelta) -> RollCall:
    """Connect to the other ranks, and return those that did not connect in time and the shared key-value store.

    `open_store` may follow on the same port.
    """
    if placement.world_size == 1:
        return RollCall(absent=[], store=dist.HashStore())
    host, port = master_address()
    is_host = placement.rank == 0 and not _torchrun_hosts_the_store()
    # torch's own attempts to connect last longer than their time-out, and fill the screen with stacks.
    if not is_host and not _comes_true(lambda: _is_listening(host, port), timeout):
        return RollCall(absent=[0], store=None)
    store = dist.TCPStore(host, port, is_master=is_host, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    return _call_roll_in(store, placement, timeout)


def _torchrun_hosts_the_store() -> bool:
    """Return whether torchrun's agent, rather than rank 0, serves the key-value store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _call_roll_in(store: dist.Store, placement: Placement, timeout: timedelta) -> RollCall:
    """Wait for the other ranks in a key-value store. Return those that are absent, and a store with fresh keys."""
    # torchrun's store outlives the ranks. After a restart it still holds the addresses of the dead ones, so each
    # attempt gets keys of its own. torchrun's count of restarts cannot name them: it can differ between nodes.
    if placement.rank == 0:
        return _announce_attempt(store, placement.world_size, timeout)
    return _ask_for_attempt(store, placement.rank, timeout)


def _ask_for_attempt(store: dist.Store, rank: int, timeout: timedelta) -> RollCall:
    """Ask rank 0 for this launch's key prefix and register under it. Return the absent ranks and the prefixed store.

    If rank 0 does not answer in time, it counts as absent and there is no store. The answer comes under a new key, so
    it cannot be left over from before a restart.
    """
    reply_key = f"ds_train/{uuid.uuid4().hex}"
    store.set(f"ds_train/question/{rank}", reply_key)
    if not _comes_true(lambda: store.check([reply_key]), timeout):
        return RollCall(absent=[0], store=None)

    attempt = dist.PrefixStore(store.get(reply_key).decode(), store)
    attempt.set(f"joined/{rank}", "yes")
    attempt.wait(["absent"], 2 * timeout)  # rank 0 may only just have begun to wait for the others
    return RollCall(json.loads(attempt.get("absent")), attempt)


def _announce_attempt(store: dist.Store, world_size: int, timeout: timedelta) -> RollCall:
    """Send a new key prefix from rank 0 to all ranks. Return those that do not register in time, and the new store.

    A request may come from a dead rank, so each is answered again until its rank has registered.
    """
    name = f"ds_train/{uuid.uuid4().hex}"
    attempt = dist.PrefixStore(name, store)
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, world_size))
    while absent and time.monotonic() < deadline:
        for rank in absent:
            question = f"ds_train/question/{rank}"
            if store.check([question]):
                store.set(store.get(question).decode(), name)
        time.sleep(_POLL_SECONDS)
        absent = [rank for rank in absent if not attempt.check([f"joined/{rank}"])]
    attempt.set("absent", json.dumps(absent))
    return RollCall(absent, attempt)


def _comes_true(condition: Callable[[], bool], timeout: timedelta) -> bool:
    """Poll a condition until it holds, and return False if the time runs out first."""
    deadline = time.monotonic() + timeout.total_seconds()
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _is_listening(host: str, port: int) -> bool:
    """Return whether a TCP connection to this host and port succeeds."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
