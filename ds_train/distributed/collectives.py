"""Communication between the ranks. With one rank, each function returns at once."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ds_train.distributed.group import host_group, rank, world_size
from ds_train.utils.errors import RunError

T = TypeVar("T")

# How gloo and NCCL say that a peer has gone. NCCL's other errors, such as a full /dev/shm, are this rank's own.
_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Timed out waiting",
    "ncclRemoteError",
    "remote process exited",
    "collective operation timeout",
    "NCCL communicator was aborted",
)


def all_gather_object(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks. All ranks must call it."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def all_gather_lists(items: Iterable[T]) -> list[T]:
    """Return every rank's items in one list, in the order of the ranks. All ranks must call it."""
    return [item for of_one_rank in all_gather_object(list(items)) for item in of_one_rank]


def from_master(value: T) -> T:
    """Return rank 0's value on every rank. All ranks must call it."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, src=0, group=host_group())
    return values[0]


def once_per_node(work: Callable[[], T]) -> T:
    """Run `work` on the first rank of each machine, and return its result to all ranks there.

    All ranks must call it.
    """
    host = socket.gethostname()
    first_rank_of_node = all_gather_object(host).index(host)
    results = []
    with together():
        if rank() == first_rank_of_node:
            results.append(work())
    return all_gather_object(results)[first_rank_of_node][0]


def all_arrive(seconds: float) -> bool:
    """Wait for all ranks, as a barrier does. Return False if one has not arrived within that many seconds."""
    try:
        if world_size() > 1:
            dist.monitored_barrier(host_group(), timeout=timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


def lost_a_peer(error: BaseException) -> bool:
    """Return whether an error looks like a lost connection to another rank, or a time-out. False with one rank."""
    if world_size() == 1 or not isinstance(error, RuntimeError):
        return False
    return any(phrase in str(error) for phrase in _LOST_PEER)


@contextmanager
def together() -> Iterator[None]:
    """Make an error on one rank an error on all ranks. All ranks must enter the block.

    If the block raises a `RunError` or an `OSError` anywhere, every rank raises it as a `RunError`. Otherwise the
    others would wait for ever in their next collective. The block itself must hold no collective.
    """
    failure: RunError | None = None
    try:
        yield
    except RunError as error:
        failure = error
    except OSError as error:
        failure = RunError(str(error))

    failures = [reported for reported in all_gather_object(failure) if reported is not None]
    if not failures:
        return
    # Every rank raises the first failure. One that met it itself raises its own copy, which has the traceback.
    first = failures[0]
    if failure is not None and str(failure) == str(first):
        raise failure
    raise first


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """Return a new tensor with the sum over ranks. All ranks must call it."""
    total = values.detach().clone()
    if world_size() > 1:
        if dist.get_backend() == "nccl":
            total = total.contiguous().cuda(torch.cuda.current_device())
        dist.all_reduce(total)
    return total.to(values.device)


def all_reduce_mean(value: float | torch.Tensor) -> Any:
    """Return the mean of a value over all ranks. All ranks must call it.

    Args:
        value: A number, or a tensor with the same shape on every rank. It is not changed.

    Returns:
        A float for a number, and a new tensor for a tensor.
    """
    if isinstance(value, torch.Tensor):
        return all_reduce_sum(value) / world_size()
    total = all_reduce_sum(torch.tensor(value, dtype=torch.float64))
    return total.item() / world_size()


def synchronize_params(module: torch.nn.Module, *, buffers_only: bool = False) -> None:
    """Copy rank 0's parameters and buffers to every rank. All ranks must call it.

    Args:
        module: The module to change in place.
        buffers_only: Copy only the buffers, such as BatchNorm's statistics.
    """
    if world_size() == 1:
        return
    # Without keep_vars, parameters could not be told from buffers.
    for tensor in module.state_dict(keep_vars=True).values():
        if not isinstance(tensor, torch.Tensor):
            continue
        if buffers_only and isinstance(tensor, torch.nn.Parameter):
            continue
        _broadcast(tensor.data)


def _broadcast(tensor: torch.Tensor) -> None:
    """Overwrite a tensor with rank 0's.

    NCCL takes only contiguous tensors on this rank's own GPU, so others are sent through a copy.
    """
    sent = tensor.contiguous()
    if tensor.is_cpu:
        dist.broadcast(sent, src=0, group=host_group())
    else:
        sent = sent.to(torch.device(tensor.device.type, torch.get_device_module(tensor.device).current_device()))
        dist.broadcast(sent, src=0)
    if sent is not tensor:
        tensor.copy_(sent)
