"""The process group, collectives and rank-0 helpers. Every helper also works without a group."""

import builtins
import csv
import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ds_train.distributed import device_claims, rendezvous
from ds_train.distributed.rendezvous import open_store
from ds_train.utils import launcher, torch_internals
from ds_train.utils.errors import RunError
from ds_train.utils.launcher import Placement, discover, master_address

__all__ = [
    "all_reduce_mean",
    "get_logger",
    "initialize",
    "is_master",
    "local_rank",
    "print_on_master_only",
    "rank",
    "save_on_master",
    "synchronize_params",
    "world_size",
    "write_csv_on_master",
]

T = TypeVar("T")

# The trainer's watchdog ends a stalled job, and names the rank. A collective's own limit must not fire first.
PATIENCE = timedelta(hours=24)
_LONGEST_PATIENCE = timedelta(days=3650)
_TIME_TO_MEET = timedelta(minutes=30)  # also a collective's limit during start-up, which is not watched
# How torch says that a peer has gone.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL", "Timed out waiting")

_host_group: dist.ProcessGroup | None = None
_more_groups: list[dist.ProcessGroup] = []
_launchers_local_rank: int | None = None
_plain_print = builtins.print


def initialize(backend: str | None = None) -> None:
    """Join the launcher's process group, or make a group of one. A group that exists is kept."""
    backend = backend or _default_backend()
    if backend != "nccl" or dist.is_initialized():
        join(backend)
        return
    index = local_rank() % torch.cuda.device_count()  # a launcher may show each only its own GPU
    torch.cuda.set_device(index)
    join(backend)
    shortage = shortage_of_devices(torch.device("cuda", index), ["CUDA_VISIBLE_DEVICES"])
    if shortage and is_master():
        get_logger(__name__).warning(shortage)  # no error, since a program may never use NCCL


def join(backend: str) -> None:
    """As `initialize`, for a caller that chooses the device itself."""
    global _host_group, _launchers_local_rank
    rendezvous.let_gloo_follow_nccl()
    if not dist.is_initialized():
        _make_default_group(discover(), backend)
    if _host_group is None:
        # Objects and waits for the disk go over gloo, outside NCCL's watchdog.
        _host_group = dist.new_group(backend="gloo", timeout=PATIENCE)
        _launchers_local_rank = local_rank()  # the variable may later be changed to the device's number
        os.environ.setdefault("LOCAL_RANK", str(local_rank()))
        _share_cores()


def shortage_of_devices(device: torch.device, variables: Iterable[str]) -> str | None:
    """Collective, over gloo: a message if ranks have had to share their device."""
    mine = device_claims.claim(device, rank=rank(), local_rank=local_rank(), variables=variables)
    return device_claims.shortage(all_gather_object(mine))


def new_group(ranks: Sequence[int]) -> dist.ProcessGroup:
    """Collective. A group on the default back end, which `outlast` knows of."""
    group = dist.new_group(list(ranks), timeout=_TIME_TO_MEET)
    if rank() in ranks:
        _more_groups.append(group)
    return group


def outlast(seconds: float) -> None:
    """Give every group's collectives a longer limit than this, also in a default group that the caller has made."""
    timeout = max(PATIENCE, timedelta(seconds=min(2 * seconds, _LONGEST_PATIENCE.total_seconds())))
    for group in (dist.group.WORLD, _host_group, *_more_groups):
        if group is not None:
            torch_internals.set_group_timeout(group, timeout)


def _default_backend() -> str:
    if torch.cuda.is_available():
        return "nccl"
    return "gloo"


def _make_default_group(place: Placement, backend: str) -> None:
    # DeepSpeed and FunASR read torchrun's variables, whichever launcher started the job.
    os.environ["RANK"] = str(place.rank)
    os.environ["WORLD_SIZE"] = str(place.world_size)
    os.environ["LOCAL_RANK"] = str(place.local_rank)

    if place.world_size == 1 and "MASTER_PORT" not in os.environ:
        os.environ["MASTER_PORT"] = str(free_port())
    host, port = master_address()
    os.environ["MASTER_ADDR"] = host
    os.environ["MASTER_PORT"] = str(port)

    store = open_store(place, _TIME_TO_MEET)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=_TIME_TO_MEET)


def _share_cores() -> None:
    """Divide the cores among the ranks that run on the same ones, unless OMP_NUM_THREADS is set."""
    cores = usable_cores()
    host_and_cores = (socket.gethostname(), cores)
    # Every rank must enter the collective, also one that has the variable set.
    ranks_on_these_cores = all_gather_object(host_and_cores).count(host_and_cores)
    if "OMP_NUM_THREADS" not in os.environ:
        fair_share = len(cores) // ranks_on_these_cores
        threads = max(1, min(torch.get_num_threads(), fair_share))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_port() -> int:
    """A TCP port of this machine that nothing uses at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shut_down() -> None:
    """Leave the process group, if there is one."""
    global _host_group
    _host_group = None
    _more_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def rank() -> int:
    """This process's rank. Before there is a group it is the launcher's, so that only rank 0 speaks from the start."""
    return launcher.rank()


def world_size() -> int:
    """The size of the group. Without a group it is 1 under any launcher, so that no helper tries a collective."""
    if dist.is_initialized():
        return dist.get_world_size()
    return 1


def local_rank() -> int:
    if _launchers_local_rank is not None:
        return _launchers_local_rank
    return discover().local_rank


def is_alone() -> bool:
    """Whether there is no other rank, also before there is a group."""
    return discover().world_size == world_size() == 1


def is_master() -> bool:
    return rank() == 0


def all_gather_object(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group)
    return values


def all_gather_lists(items: Iterable[T]) -> list[T]:
    """Every rank's items in one list, in the order of the ranks, on every rank."""
    return [item for of_one_rank in all_gather_object(list(items)) for item in of_one_rank]


def from_master(value: T) -> T:
    """Rank 0's value, on every rank."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, src=0, group=_host_group)
    return values[0]


def once_per_node(work: Callable[[], T]) -> T:
    """Collective. The first rank on each machine does the work, and the others there get its result."""
    host = socket.gethostname()
    first_rank_of_node = all_gather_object(host).index(host)
    results = []
    with together():
        if rank() == first_rank_of_node:
            results.append(work())
    return all_gather_object(results)[first_rank_of_node][0]


def all_arrive(seconds: float) -> bool:
    """A barrier that gives up: False if some rank has not come within that time."""
    try:
        if world_size() > 1:
            dist.monitored_barrier(_host_group, timeout=timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


def lost_a_peer(error: BaseException) -> bool:
    """Whether the error only shows that another rank has gone."""
    if world_size() == 1 or not isinstance(error, RuntimeError):
        return False
    return any(phrase in str(error) for phrase in _LOST_PEER)


@contextmanager
def together() -> Iterator[None]:
    """Collective. If the block raises a `RunError` or an `OSError` on any rank, all ranks raise it.

    Otherwise the others would wait for ever in their next collective. The block itself must hold none.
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
    """A new tensor with the sum over ranks."""
    total = values.detach().clone()
    if world_size() > 1:
        if dist.get_backend() == "nccl":
            total = total.contiguous().cuda(torch.cuda.current_device())
        dist.all_reduce(total)
    return total.to(values.device)


def all_reduce_mean(value: float | torch.Tensor) -> Any:
    """The mean over ranks: a float for a number, a new tensor for a tensor."""
    if isinstance(value, torch.Tensor):
        return all_reduce_sum(value) / world_size()
    total = all_reduce_sum(torch.tensor(value, dtype=torch.float64))
    return total.item() / world_size()


def synchronize_params(module: torch.nn.Module, *, buffers_only: bool = False) -> None:
    """Give every rank rank 0's parameters and buffers."""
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
    """NCCL takes only contiguous tensors on this rank's own GPU, and a caller's model may be on another."""
    sent = tensor.contiguous()
    if tensor.is_cpu:
        dist.broadcast(sent, src=0, group=_host_group)
    else:
        sent = sent.to(torch.device(tensor.device.type, torch.get_device_module(tensor.device).current_device()))
        dist.broadcast(sent, src=0)
    if sent is not tensor:
        tensor.copy_(sent)


def save_on_master(value: object, path: str | Path) -> None:
    """`torch.save`, on rank 0 only."""
    if is_master():
        save_tensors(value, Path(path))


def save_tensors(value: object, path: Path) -> None:
    """`torch.save` through a Python file, so that a full disk is an OSError. torch's own writer hides the cause."""
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def write_csv_on_master(row: Mapping[str, object], path: str | Path) -> None:
    """Append a row, on rank 0 only. A new column rewrites the header."""
    if not is_master():
        return
    path = Path(path)
    path.touch()
    with path.open("r+", newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        old_columns = list(reader.fieldnames or [])
        columns = list(dict.fromkeys([*old_columns, *row]))  # each name once, with the row's new ones last
        writer = csv.DictWriter(file, columns)
        if columns == old_columns:
            file.seek(0, os.SEEK_END)
        else:
            old_rows = list(reader)
            file.seek(0)
            writer.writeheader()
            writer.writerows(old_rows)
        writer.writerow(row)


class RankLogger(logging.LoggerAdapter):
    """A standard logger that can also log on rank 0 alone. `get_logger` makes one."""

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs  # the base class would drop the caller's `extra`

    def info_on_master(self, message: object, *args: object) -> None:
        if is_master():
            self.info(message, *args)


def get_logger(name: str) -> RankLogger:
    """The standard logger of that name, with `info_on_master`."""
    return RankLogger(logging.getLogger(name), {})


def print_on_master_only(enabled: bool = True, *, time_stamps: bool = True) -> None:
    """Make `print` silent on other ranks, unless it is called with `force=True`."""

    def print_on_master(*values: object, force: bool = False, **options: Any) -> None:
        if not (force or is_master()):
            return
        if time_stamps:
            _plain_print(f"[{datetime.now():%H:%M:%S}]", *values, **options)
        else:
            _plain_print(*values, **options)

    if enabled:
        builtins.print = print_on_master
    else:
        builtins.print = _plain_print
