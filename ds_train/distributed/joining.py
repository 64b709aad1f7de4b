"""Joins the launcher's process group, and shares out the machine's GPUs and cores."""

import os
import socket
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ds_train.distributed import device_claims, interfaces
from ds_train.distributed.collectives import all_gather_object
from ds_train.distributed.group import TIME_TO_MEET, host_group, is_master, local_rank, make_host_group, rank
from ds_train.distributed.master_only import get_logger
from ds_train.distributed.rendezvous import open_store
from ds_train.utils.launcher import Placement, discover, master_address


def initialize(backend: str | None = None) -> None:
    """Join the launcher's process group, or make a group of one process. A group that exists is kept.

    Args:
        backend: "nccl" or "gloo". The default is NCCL if there is a GPU, and this rank's GPU is then selected.
    """
    backend = backend or _default_backend()
    if backend != "nccl" or dist.is_initialized():
        join(backend)
        return
    index = local_rank() % torch.cuda.device_count()  # a launcher may show each only its own GPU
    torch.cuda.set_device(index)
    join(backend)
    shortage = shortage_of_devices(torch.device("cuda", index), ["CUDA_VISIBLE_DEVICES"])
    if shortage and is_master():
        get_logger("ds_train.distributed").warning(shortage)  # no error, since a program may never use NCCL


def join(backend: str) -> None:
    """Join or make the process group and the gloo group, and divide the CPU cores among the ranks.

    Unlike `initialize`, it selects no GPU.
    """
    interfaces.let_gloo_follow_nccl()
    if not dist.is_initialized():
        _make_default_group(discover(), backend)
    if host_group() is None:
        make_host_group()
        _share_cores()


def shortage_of_devices(device: torch.device, variables: Iterable[str]) -> str | None:
    """Return a message if ranks share a GPU because their host has too few, and otherwise None.

    All ranks must call it.
    """
    mine = device_claims.claim(device, rank=rank(), local_rank=local_rank(), variables=variables)
    return device_claims.shortage(all_gather_object(mine))


def _default_backend() -> str:
    """Return "nccl" if there is a GPU, and otherwise "gloo"."""
    if torch.cuda.is_available():
        return "nccl"
    return "gloo"


def _make_default_group(place: Placement, backend: str) -> None:
    """Set torchrun's environment variables, and initialize torch's default process group."""
    # DeepSpeed and FunASR read torchrun's variables, whichever launcher started the job.
    os.environ["RANK"] = str(place.rank)
    os.environ["WORLD_SIZE"] = str(place.world_size)
    os.environ["LOCAL_RANK"] = str(place.local_rank)

    if place.world_size == 1 and "MASTER_PORT" not in os.environ:
        os.environ["MASTER_PORT"] = str(free_port())
    host, port = master_address()
    os.environ["MASTER_ADDR"] = host
    os.environ["MASTER_PORT"] = str(port)

    store = open_store(place, TIME_TO_MEET)
    interfaces.keep_gloo_off_loopback(store, place)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size, timeout=TIME_TO_MEET)


def _share_cores() -> None:
    """Limit torch's threads to this rank's share of the CPU cores, unless OMP_NUM_THREADS is set.

    All ranks must call it.
    """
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
    """Return the numbers of the CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_port() -> int:
    """Return a TCP port of this machine that nothing uses at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
