"""Chooses which of a machine's GPUs each rank takes."""

import os
import re

import torch
from deepspeed.accelerator import get_accelerator

from ds_train import distributed
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_DEVICE_SETTING = re.compile(r"([a-z]+)(?::(\d+))?")


def choose_index(setting: str | None) -> int:
    """Return the index of this rank's GPU: the local rank, modulo the number of visible GPUs.

    A process that runs alone takes the GPU named in `setting`, the recipe's `device`, if that GPU exists.
    """
    count = get_accelerator().device_count()
    wanted = _index_in(setting)
    if wanted is not None and wanted < count and distributed.is_alone():
        return wanted
    return distributed.local_rank() % count  # a launcher may show each rank only its own


def check_choice(setting: str | None, index: int) -> None:
    """Raise a UserError if ranks share a GPU, or if the recipe's `device` names a GPU that the run cannot use.

    One rank may name any visible GPU. Several may name only GPU 0, which is ignored with a warning. All ranks must call
    it.
    """
    accelerator = get_accelerator()
    device = torch.device(accelerator.device_name(index))
    shortage = distributed.shortage_of_devices(device, accelerator.visible_devices_envs())
    if shortage:
        raise UserError(shortage)
    count = accelerator.device_count()
    wanted = _index_in(setting)
    if wanted is None:
        return
    if distributed.world_size() == 1:
        if wanted >= count:
            raise UserError(f"device={setting}, but this process sees {count} GPUs, which are numbered from 0")
    elif wanted > 0:
        raise UserError(
            f"device={setting} would put all {distributed.world_size()} ranks on one GPU. "
            "Remove it, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    else:
        log.warning(f"device={setting} is ignored: under a launcher, each rank takes a GPU of its own")


def warn_of_other_kind(setting: str | None, kind: str) -> None:
    """Warn if the recipe's `device` asks for another kind of device than the run has, such as cuda on a CPU."""
    if setting and setting.lower().partition(":")[0] != kind:
        log.warning(f"device={setting} is not available, so the run is on {kind}")


def tell_deepspeed(index: int) -> None:
    """Overwrite the local rank with the GPU's index, in those of its environment variables that are set.

    DeepSpeed picks its GPU by them.
    """
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if name in os.environ:
            os.environ[name] = str(index)


def describe(device: torch.device) -> str:
    """Return a device's name for the user, such as "cuda:1 (NVIDIA H100, 79 GB)"."""
    if device.type != "cuda":
        return str(device)
    properties = torch.cuda.get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 2**30:.0f} GB)"


def _index_in(setting: str | None) -> int | None:
    """Return the index in a setting such as "cuda:1", or None if it has none or names another kind of device."""
    match = _DEVICE_SETTING.fullmatch((setting or "").lower())
    if match and match[2] and match[1] == get_accelerator().device_name():
        return int(match[2])
    return None
