"""Checks that an all-reduce gives the right sum, and measures its bandwidth."""

import time

import torch
import torch.distributed as dist

from ds_train import distributed
from ds_train.doctor.findings import Finding, name_ranks
from ds_train.metrics.memory import GB, size

GLOO_ADVICE = (
    "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, "
    "and let the firewall pass all TCP ports between them."
)
DEVICE_ADVICE = (
    "Run again with NCCL_DEBUG=INFO. Set NCCL_SOCKET_IFNAME to the network interface that joins the nodes. "
    "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 show whether the links between GPUs, or InfiniBand, are to blame."
)

_HOST_BYTES = 2**23
_DEVICE_BYTES = 2**26
_TIMED_ROUNDS = 3


def check_gloo() -> Finding:
    """Test an all-reduce over gloo, and return the finding. All ranks must call it."""
    group = dist.new_group(backend="gloo")
    return _check("gloo", group, torch.empty(_HOST_BYTES // 4), GLOO_ADVICE)


def device_backend() -> str:
    """Return the name of the back end that carries the gradients, such as "nccl"."""
    return str(dist.get_backend())


def check_device(device: torch.device) -> Finding:
    """Test an all-reduce on the GPUs, over the group that carries the gradients, and return the finding.

    All ranks must call it.
    """
    return _check(device_backend(), None, torch.empty(_DEVICE_BYTES // 4, device=device), DEVICE_ADVICE)


def _check(backend: str, group: dist.ProcessGroup | None, values: torch.Tensor, advice: str) -> Finding:
    """Run an all-reduce of `values` over the group, and return a finding: a wrong sum, or else the bandwidth."""
    count = distributed.world_size()
    values.fill_(distributed.rank() + 1)
    dist.all_reduce(values, group=group)  # the first also connects, so it is not timed
    is_right = bool((values == sum(range(1, count + 1))).all())
    wrong = [rank for rank, right in enumerate(distributed.all_gather_object(is_right)) if not right]
    if wrong:
        return Finding(backend, "failed", f"an all-reduce gave a wrong sum on {name_ranks(wrong)}", advice)
    if count == 1:
        return Finding(backend, "ok", "it starts; one rank has no bandwidth to measure")

    seconds = max(distributed.all_gather_object(_seconds_per_round(group, values)))
    # In a ring, each rank sends all parts but its own twice: once to be summed, and once as the sum.
    sent = values.nbytes * 2 * (count - 1) / count
    bandwidth = sent / seconds
    detail = f"all-reduce of {size(values.nbytes)} at {bandwidth / GB:.2f} GB/s"
    return Finding(backend, "ok", detail, figures={"bytes_per_second": bandwidth})


def _seconds_per_round(group: dist.ProcessGroup | None, values: torch.Tensor) -> float:
    """Return the mean time of an all-reduce of `values`."""
    began = time.perf_counter()
    for _ in range(_TIMED_ROUNDS):
        dist.all_reduce(values, group=group)
    values[0].item()  # waits for the device
    return (time.perf_counter() - began) / _TIMED_ROUNDS
