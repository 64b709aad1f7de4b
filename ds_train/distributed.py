"""Rank discovery, the process group and rank-0 helpers. Every helper also works without a group."""

import builtins
import csv
import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ds_train.errors import RunError, UserError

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

# The trainer's watchdog ends a stalled job; a collective's own limit must not fire during a long save.
PATIENCE = timedelta(hours=24)

# Rank, world size and local rank, under each launcher. SLURM's step variables exist only under srun, so a
# single process inside a job of many tasks is not mistaken for one of them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)

_host_group: dist.ProcessGroup | None = None
_plain_print = builtins.print


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def discover(environ: Mapping[str, str] = os.environ) -> Placement:
    """Where the launcher put this process: deepspeed, torchrun, Open MPI, SLURM, or none."""
    for rank_name, size_name, local_name in _LAUNCHERS:
        if size_name == "SLURM_NTASKS" and _is_slurm_batch_script(environ):
            continue
        if rank_name in environ and size_name in environ:
            return Placement(int(environ[rank_name]), int(environ[size_name]), int(environ.get(local_name, 0)))
    return Placement()


def _is_slurm_batch_script(environ: Mapping[str, str]) -> bool:
    return "SLURM_JOB_NAME" in environ and not {"SLURM_STEP_ID", "SLURM_STEPID"} & set(environ)


def master_address(environ: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """MASTER_ADDR and MASTER_PORT, or defaults that every rank of the job works out alike."""
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    mpi_nodes_differ = environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") != environ.get("OMPI_COMM_WORLD_SIZE")
    if "MASTER_ADDR" in environ:
        host = environ["MASTER_ADDR"]
    elif nodes:
        host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12],big1 -> gpu07
    elif mpi_nodes_differ:
        raise UserError("mpirun on several nodes needs rank 0's host: add -x MASTER_ADDR=<host>")
    else:
        host = "127.0.0.1"
    job = environ.get("SLURM_JOB_ID", "")
    return host, int(environ.get("MASTER_PORT") or (15000 + int(job) % 10000 if job.isdigit() else 29500))


def initialize(backend: str | None = None) -> None:
    """Join the launcher's process group, or make a group of one. A group that exists is kept."""
    global _host_group
    if not dist.is_initialized():
        _join(discover(), backend or ("nccl" if torch.cuda.is_available() else "gloo"))
    if _host_group is None:
        # Objects and waits for the disk go over gloo, outside NCCL's watchdog.
        _host_group = dist.new_group(backend="gloo", timeout=PATIENCE)
        os.environ.setdefault("LOCAL_RANK", str(local_rank()))
        _share_cores()


def _join(placement: Placement, backend: str) -> None:
    os.environ.update(
        RANK=str(placement.rank), WORLD_SIZE=str(placement.world_size), LOCAL_RANK=str(placement.local_rank)
    )
    if backend == "nccl":
        torch.cuda.set_device(placement.local_rank % torch.cuda.device_count())
    if placement.world_size == 1 and "MASTER_PORT" not in os.environ:
        os.environ["MASTER_PORT"] = str(free_port())
    host, port = master_address()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    # A process on its own needs no rendezvous, so any number of them can run side by side.
    store = dist.HashStore() if placement.world_size == 1 else None
    dist.init_process_group(
        backend, store=store, rank=placement.rank, world_size=placement.world_size, timeout=timedelta(minutes=30)
    )


def _share_cores() -> None:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    here = (socket.gethostname(), cores)
    sharers = gather(here).count(here)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, min(torch.get_num_threads(), len(cores) // sharers))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shut_down() -> None:
    global _host_group
    _host_group = None
    if dist.is_initialized():
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else discover().rank


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    return discover().local_rank


def is_master() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group)
    return values


def from_master(value: T) -> T:
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, src=0, group=_host_group)
    return values[0]


def all_arrive(seconds: float) -> bool:
    """A barrier that gives up."""
    try:
        if world_size() > 1:
            dist.monitored_barrier(_host_group, timeout=timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


@contextmanager
def together() -> Iterator[None]:
    """Fail on every rank if the block fails on any. The block itself must hold no collective."""
    failure: RunError | None = None
    try:
        yield
    except RunError as error:
        failure = error
    except OSError as error:
        failure = RunError(str(error))
    for first in filter(None, gather(failure)):
        raise failure if failure is not None and str(failure) == str(first) else first


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """A new tensor with the sum over ranks."""
    total = values.detach().clone()
    if world_size() > 1:
        total = total.cuda() if dist.get_backend() == "nccl" else total
        dist.all_reduce(total)
    return total.to(values.device)


def all_reduce_mean(value: float | torch.Tensor) -> Any:
    """The mean over ranks: a float for a number, a new tensor for a tensor."""
    if isinstance(value, torch.Tensor):
        return all_reduce_sum(value) / world_size()
    return all_reduce_sum(torch.tensor(value, dtype=torch.float64)).item() / world_size()


def synchronize_params(module: torch.nn.Module, *, buffers_only: bool = False) -> None:
    """Give every rank rank 0's parameters and buffers."""
    if world_size() > 1:
        for tensor in module.state_dict(keep_vars=True).values():
            if isinstance(tensor, torch.Tensor) and not (buffers_only and isinstance(tensor, torch.nn.Parameter)):
                dist.broadcast(tensor.data, src=0, group=_host_group if tensor.is_cpu else None)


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
        known = list(reader.fieldnames or [])
        columns = list(dict.fromkeys([*known, *row]))
        rows: list[Mapping[str, object]] = [row] if columns == known else [*reader, row]
        file.seek(0, os.SEEK_END if columns == known else os.SEEK_SET)
        writer = csv.DictWriter(file, columns)
        if columns != known:
            writer.writeheader()
        writer.writerows(rows)


class RankLogger(logging.LoggerAdapter):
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
        if force or is_master():
            stamp = [f"[{datetime.now():%H:%M:%S}]"] if time_stamps else []
            _plain_print(*stamp, *values, **options)

    builtins.print = print_on_master if enabled else _plain_print
