"""Reads this process's rank, and rank 0's address, from the launcher's environment variables.

It lies outside `distributed/` because logging needs the rank before torch has been imported.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from ds_train.utils.errors import UserError

_DEFAULT_PORT = 29500  # torch's own
# SLURM jobs can share a node, so each takes a port from this range by its job number.
_FIRST_SLURM_PORT = 15000
_SLURM_PORT_COUNT = 10000

# Rank, world size and local rank, under each launcher. SLURM's step variables exist only under srun, so a
# single process inside a job of many tasks is not mistaken for one of them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Placement:
    """This process's place in the job, as its launcher gave it. The defaults are a process on its own."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def discover(environ: Mapping[str, str] = os.environ) -> Placement:
    """Return the rank, world size and local rank that deepspeed, torchrun, Open MPI or SLURM has set.

    Without a launcher, that is rank 0 of 1.
    """
    for rank_name, size_name, local_name in _LAUNCHERS:
        if rank_name == "SLURM_PROCID" and _is_in_an_interactive_shell(environ):
            break
        if size_name == "SLURM_NTASKS" and _is_slurm_batch_script(environ):
            continue
        if rank_name in environ and size_name in environ:
            return Placement(
                rank=int(environ[rank_name]),
                world_size=int(environ[size_name]),
                local_rank=int(environ.get(local_name, 0)),
            )
    return Placement()


def rank() -> int:
    """Return this process's rank. Before there is a process group, the launcher's variables give it."""
    dist = sys.modules.get("torch.distributed")  # there is no group before torch has been imported
    if dist is not None and hasattr(dist, "get_rank") and dist.is_initialized():
        return dist.get_rank()
    return discover().rank


def was_started_by_srun(environ: Mapping[str, str] = os.environ) -> bool:
    """Return whether srun started this process directly, and not through another launcher."""
    by_another = "TORCHELASTIC_RUN_ID" in environ or "LOCAL_SIZE" in environ  # torchrun's, and DeepSpeed's
    by_hand = _is_slurm_batch_script(environ) or _is_in_an_interactive_shell(environ)
    return "SLURM_LOCALID" in environ and not by_another and not by_hand


def _is_in_an_interactive_shell(environ: Mapping[str, str]) -> bool:
    """Return whether this process was started from the shell of `srun --pty bash`, which is one task of several.

    A second srun from that shell passes the variable on to its tasks. Each of those is this process itself, or a
    script without a terminal.
    """
    if "SLURM_PTY_PORT" not in environ:
        return False
    try:
        task = psutil.Process(int(environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and (task.terminal() is not None or len(task.cmdline()) == 1)
    except (KeyError, psutil.Error):
        return True


def _is_slurm_batch_script(environ: Mapping[str, str]) -> bool:
    """Return whether this process runs in a SLURM job, but was not started by srun."""
    is_in_a_step = "SLURM_STEP_ID" in environ or "SLURM_STEPID" in environ
    return "SLURM_JOB_NAME" in environ and not is_in_a_step


def master_address(environ: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Return rank 0's host and port: MASTER_ADDR and MASTER_PORT, or defaults that are the same on every rank."""
    return _master_host(environ), _master_port(environ)


def _master_host(environ: Mapping[str, str]) -> str:
    """Return rank 0's host: MASTER_ADDR, or SLURM's first node, or else this machine.

    mpirun on several nodes without either raises a UserError.
    """
    if "MASTER_ADDR" in environ:
        return environ["MASTER_ADDR"]
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if nodes:
        # gpu[07-09,12],big1 -> gpu07,big1 -> gpu07
        first_of_each_range = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes)
        return first_of_each_range.split(",")[0]
    mpi_spans_nodes = environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") != environ.get("OMPI_COMM_WORLD_SIZE")
    if mpi_spans_nodes:
        raise UserError("mpirun on several nodes needs rank 0's host: add -x MASTER_ADDR=<host>")
    return "127.0.0.1"


def _master_port(environ: Mapping[str, str]) -> int:
    """Return MASTER_PORT, or a port derived from the SLURM job's number, or else torch's default."""
    if environ.get("MASTER_PORT"):
        return int(environ["MASTER_PORT"])
    job_id = environ.get("SLURM_JOB_ID", "")
    if job_id.isdigit():
        return _FIRST_SLURM_PORT + int(job_id) % _SLURM_PORT_COUNT
    return _DEFAULT_PORT
