"""The process groups, and this process's place in them. Every function also works without a group."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from ds_train.utils import launcher, torch_internals
from ds_train.utils.launcher import discover

# The trainer's watchdog ends a stalled job, and names the rank. A collective's own limit must not fire first.
_LONG_TIMEOUT = timedelta(hours=24)
_LONGEST_TIMEOUT = timedelta(days=3650)
TIME_TO_MEET = timedelta(minutes=30)  # also a collective's limit during start-up, which is not watched

_host_group: dist.ProcessGroup | None = None
_more_groups: list[dist.ProcessGroup] = []
_launchers_local_rank: int | None = None


def rank() -> int:
    """Return this process's rank. Before there is a process group, the launcher's variables give it."""
    return launcher.rank()


def world_size() -> int:
    """Return the number of ranks. Without a process group it is 1, so that no helper tries to communicate."""
    if dist.is_initialized():
        return dist.get_world_size()
    return 1


def local_rank() -> int:
    """Return this process's rank among those on its machine."""
    if _launchers_local_rank is not None:
        return _launchers_local_rank
    return discover().local_rank


def is_alone() -> bool:
    """Return whether this is the only rank. It can be asked before there is a process group."""
    return discover().world_size == world_size() == 1


def is_master() -> bool:
    """Return whether this is rank 0."""
    return rank() == 0


def host_group() -> dist.ProcessGroup | None:
    """Return the gloo group over which Python objects travel. It is None before the ranks have joined."""
    return _host_group


def make_host_group() -> None:
    """Make the gloo group for objects and for waits on the disk, which NCCL's watchdog would cut short.

    It also remembers the local rank, and sets LOCAL_RANK if that is unset. All ranks must call it.
    """
    global _host_group, _launchers_local_rank
    _host_group = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
    _launchers_local_rank = local_rank()  # the variable may later be changed to the device's number
    os.environ.setdefault("LOCAL_RANK", str(local_rank()))


def new_group(ranks: Sequence[int]) -> dist.ProcessGroup:
    """Make a process group of these ranks, whose time-out `extend_timeouts` can raise later. All ranks must call it."""
    group = dist.new_group(list(ranks), timeout=TIME_TO_MEET)
    if rank() in ranks:
        _more_groups.append(group)
    return group


def extend_timeouts(seconds: float) -> None:
    """Raise every process group's time-out above this many seconds, so that our own watchdog fires first."""
    timeout = max(_LONG_TIMEOUT, timedelta(seconds=min(2 * seconds, _LONGEST_TIMEOUT.total_seconds())))
    for group in (dist.group.WORLD, _host_group, *_more_groups):
        if group is not None:
            torch_internals.set_group_timeout(group, timeout)


def shut_down() -> None:
    """Leave the process group, if there is one."""
    global _host_group
    _host_group = None
    _more_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
