"""Describes each rank's hardware and limits, and warns where they are not enough to train."""

import os
import resource
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import torch

from ds_train import distributed
from ds_train.doctor import versions
from ds_train.doctor.findings import Finding, Machine, name_ranks
from ds_train.engine import devices, runtime
from ds_train.metrics.memory import GB, size

_SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_MEMORY = GB
_ENOUGH_OPEN_FILES = 4096
_NVIDIA_SMI_SECONDS = 20


def this_machine() -> Machine:
    """Return a `Machine` with this rank's device, memory, limits and package versions.

    It needs no process group, so that it works when none can be made.
    """
    device = runtime.device()
    device_name = ""
    visible_gpus = 0
    unused_gpus = 0
    if runtime.is_cpu():
        memory = psutil.virtual_memory().total
        unused_gpus = _gpus_that_the_driver_lists()
    else:
        device = torch.device(device.type, devices.choose_index(None))
        properties = torch.get_device_module(device).get_device_properties(device)
        visible_gpus = torch.get_device_module(device).device_count()
        device_name = properties.name
        memory = properties.total_memory
    return Machine(
        rank=distributed.rank(),
        host=socket.gethostname(),
        device=str(device),
        device_name=device_name,
        memory=memory,
        cores=len(distributed.usable_cores()),
        shared_memory=_free_shared_memory(),
        open_files=_open_file_limit(),
        visible_gpus=visible_gpus,
        unused_gpus=unused_gpus,
        asked_for_cpu=os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
        versions=versions.installed(),
    )


def judge(machines: list[Machine]) -> list[Finding]:
    """Return a finding for each problem with GPUs, cores, shared memory or open files."""
    findings = [check(machines) for check in (_unused_gpus, _untested_gpus, _cores, _shared_memory, _open_files)]
    return [finding for finding in findings if finding]


def _gpus_that_the_driver_lists() -> int:
    """Return the number of GPUs that nvidia-smi lists, or 0 if it does not run."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _free_shared_memory() -> int | None:
    """Return the free bytes in /dev/shm, or None if there is no such folder."""
    if not _SHARED_MEMORY.is_dir():
        return None
    return shutil.disk_usage(_SHARED_MEMORY).free


def _open_file_limit() -> int | None:
    """Return how many files this process may have open, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return None
    return limit


def _unused_gpus(machines: list[Machine]) -> Finding | None:
    """Return a finding if a rank runs on the CPU although its machine has GPUs."""
    on_cpu = [machine for machine in machines if machine.unused_gpus]
    if not on_cpu:
        return None
    detail = f"nvidia-smi lists GPUs for {name_ranks(machine.rank for machine in on_cpu)}"
    if all(machine.asked_for_cpu for machine in on_cpu):
        advice = "To use the GPUs, unset CUDA_VISIBLE_DEVICES and DS_ACCELERATOR."
        return Finding("GPUs", "warning", f"{detail}, but the environment asks for the CPU", advice)
    if any(machine.versions["CUDA"] is None for machine in on_cpu):
        advice = "Install a CUDA build of torch, for a CUDA version that the driver supports: nvidia-smi shows it."
        return Finding("GPUs", "failed", f"{detail}, but torch is a CPU-only build", advice)
    advice = "Check CUDA_VISIBLE_DEVICES. Then update the driver, or install a build of torch for an older CUDA."
    return Finding("GPUs", "failed", f"{detail}, but torch cannot use any", advice)


def _untested_gpus(machines: list[Machine]) -> Finding | None:
    """Return a warning if a machine has more GPUs than ranks, so that some are not tested."""
    ranks_on = Counter(machine.host for machine in machines)
    for machine in machines:
        tested = ranks_on[machine.host]
        if tested < machine.visible_gpus:
            detail = f"only {tested} of the {machine.visible_gpus} GPUs of {machine.host} had a rank to test it"
            advice = (
                f"To test all, and their links: torchrun --nproc_per_node {machine.visible_gpus} -m ds_train doctor"
            )
            return Finding("GPUs", "warning", detail, advice)
    return None


def _cores(machines: list[Machine]) -> Finding | None:
    """Return a warning if a rank is bound to a single CPU core."""
    ranks = [machine.rank for machine in machines if machine.cores == 1]
    if not ranks:
        return None
    advice = "Loader workers need cores of their own. Give mpirun --bind-to none, or srun --cpus-per-task."
    return Finding("cores", "warning", f"{name_ranks(ranks)} may run on only one core", advice)


def _shared_memory(machines: list[Machine]) -> Finding | None:
    """Return a warning if a rank has too little free shared memory."""
    free = {machine.rank: machine.shared_memory for machine in machines}
    ranks = [rank for rank, count in free.items() if count is not None and count < _ENOUGH_SHARED_MEMORY]
    if not ranks:
        return None
    detail = f"less than {size(_ENOUGH_SHARED_MEMORY)} is free in {_SHARED_MEMORY} on {name_ranks(ranks)}"
    advice = "Loader workers and NCCL pass data through it. Enlarge it, as with docker run --shm-size=8g."
    return Finding("shared memory", "warning", detail, advice)


def _open_files(machines: list[Machine]) -> Finding | None:
    """Return a warning if a rank's limit on open files is too low."""
    ranks = [machine.rank for machine in machines if machine.open_files and machine.open_files < _ENOUGH_OPEN_FILES]
    if not ranks:
        return None
    detail = f"{name_ranks(ranks)} may open fewer than {_ENOUGH_OPEN_FILES} files"
    advice = "Each tensor from a loader worker holds a file open. Run ulimit -n 65536 before the launcher."
    return Finding("open files", "warning", detail, advice)
