"""What the `simulated` and `device` fixtures give to a test."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

from tests.support import visibility
from tests.support.simulated_cuda import build


@dataclass(frozen=True)
class Device:
    """Use it as `run(function, device=device.name, ranks=device.ranks)`."""

    name: str
    ranks: int  # 2, or 1 on a machine with one GPU: NCCL does not let ranks share a device
    tolerance: float  # for fp32 weights after a few steps without dropout, against the same steps on the CPU

    @property
    def is_simulated(self):
        return self.name == "simulated"

    @property
    def only_the_first(self):
        """The variables that show a process one of these devices."""
        visible = "" if self.is_simulated else visibility.for_gpus(os.environ).get("CUDA_VISIBLE_DEVICES", "")
        return {"CUDA_VISIBLE_DEVICES": visible.partition(",")[0] or "0"}

    def require_two(self):
        if self.ranks < 2:
            pytest.skip("this needs two GPUs")

    def require_bf16(self):
        if not self.is_simulated and not _ask_the_gpus("torch.cuda.is_bf16_supported(including_emulation=False)"):
            pytest.skip("this GPU has no bf16")


def simulated_or_skip():
    reason = _why_no_simulation()
    if reason:
        pytest.skip(reason)
    return Device("simulated", ranks=2, tolerance=1e-6)


def gpu_or_skip():
    if torch.version.cuda is None:
        pytest.skip("no GPU: this torch is built without CUDA")
    if _gpu_count() == 0:
        pytest.skip("no GPU is visible")
    # A GPU sums in another order, and TF32 keeps 10 bits of each factor.
    return Device("gpu", ranks=min(2, _gpu_count()), tolerance=1e-3)


@functools.cache
def _why_no_simulation():
    try:
        build.library()
    except build.Unavailable as error:
        return str(error)
    return None


def _gpu_count():
    return _ask_the_gpus("torch.cuda.is_available() and torch.cuda.device_count()")


@functools.cache
def _ask_the_gpus(expression):
    """Its value as an integer, from another process, since this one cannot see them."""
    command = [sys.executable, "-c", f"import torch; print(int({expression}))"]
    printed = subprocess.check_output(command, env=visibility.for_gpus(os.environ), text=True, timeout=120)
    return int(printed.split()[-1])
