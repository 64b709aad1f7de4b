"""Finds ranks that have taken the same GPU. NCCL would hang on them, or fail without a clear message."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ds_train.utils import launcher


@dataclass(frozen=True)
class Claim:
    """One rank's device, described so that it can be compared with those of the other ranks."""

    host: str
    identity: tuple[str, ...]
    is_beyond_count: bool  # the local rank is not among the devices that the rank sees


def claim(device: torch.device, *, rank: int, local_rank: int, variables: Iterable[str]) -> Claim:
    """Return a `Claim` with this rank's host and the identity of its GPU, to find ranks that share one.

    Nothing is reserved. `variables` are the environment variables that choose which devices a process sees.
    """
    count = torch.get_device_module(device).device_count()
    # The slices of one MIG card share its UUID. Under SLURM's cgroups, every rank's variable says 0.
    visible = [os.environ.get(name, "") for name in variables]
    uuid = None
    if device.type == "cuda":
        uuid = getattr(torch.cuda.get_device_properties(device.index), "uuid", None)
    if uuid is None and count == 1 and launcher.was_started_by_srun():
        uuid = rank  # nothing tells the devices apart, so SLURM is trusted
    identity = (*visible, str(device.index), str(uuid))
    return Claim(socket.gethostname(), identity, is_beyond_count=local_rank >= count)


def shortage(claims: list[Claim]) -> str | None:
    """Return a message if a host has more ranks than GPUs, and otherwise None."""
    for host in dict.fromkeys(claim.host for claim in claims if claim.is_beyond_count):
        identities = [claim.identity for claim in claims if claim.host == host]
        devices = len(set(identities))
        if devices < len(identities):
            noun = "GPU" if devices == 1 else "GPUs"
            return (
                f"{len(identities)} ranks run on {host}, and see only {devices} {noun}. Start at most {devices} "
                "there, or show them more with CUDA_VISIBLE_DEVICES. accum_grad can make up for fewer ranks."
            )
    return None
