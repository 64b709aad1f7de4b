"""A strict CUDA device, and NCCL, simulated on a CPU-only torch.

Tensors on `cuda:N` live in host memory and are computed by the CPU's kernels. So a run gives the CPU's weights, while
torch, DeepSpeed, FunASR and ds_train all take their CUDA branches.

It shows: tensors mixed across devices; NCCL given a host tensor, another rank's device, or a tensor that is not
contiguous; an invalid ordinal; CUDA in a forked process; bytes in use, their peak, and running out of them; and each
launch, host sync and collective (`counting`, and `hooks.Count`). CUDA graphs replay their operators on the captured
addresses, without Python, and refuse what CUDA refuses (`graphs`).

It does not show: time; races, since streams and events do nothing; cuDNN, flash attention and Triton; the caching
allocator; or the device's own random numbers, since draws come from the host's generator.

The environment of a process describes its hardware:

    CUDA_VISIBLE_DEVICES    as many devices as it lists (default: 0,1). Each one's uuid is made from its name here.
    SIMULATED_CUDA_UUID     their uuids instead, as under SLURM's cgroups, where every rank's device is called 0
    SIMULATED_CUDA_MEMORY   bytes of device memory (default: 80e9)

Importing this package changes nothing, and does not import torch.
"""

import functools
import os
import sys
from pathlib import Path

# Put in front of Python's arguments, this runs them, and every Python process that they start, on the simulation.
PYTHON = (sys.executable, "-m", __name__)


def install():
    """Give this process the hardware that its environment describes. The first call must come before torch's import."""
    from tests.support.simulated_cuda import hardware

    hardware.read_environment()
    _register_with_torch()


@functools.cache
def _register_with_torch():
    from tests.support.simulated_cuda import binding, graphs, nccl, operators, torch_cuda

    binding.native.simulated_register()
    torch_cuda.install()
    graphs.install()
    operators.install()
    nccl.install()


def devices_used():
    """The indexes of the devices on which this process has run an operator."""
    from tests.support.simulated_cuda import hardware

    return hardware.used()


def generator():
    """The current device's generator. torch seeds, saves and restores it, but only a test draws from it."""
    from tests.support.simulated_cuda import torch_cuda

    return torch_cuda.generators[torch_cuda.current_device()]


def in_every_python(variables):
    """The variables, changed so that each Python process that is started with them installs the device."""
    package = Path(__file__).parent
    folders = [str(package / "startup"), str(package.parents[2]), variables.get("PYTHONPATH")]
    return {**variables, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
