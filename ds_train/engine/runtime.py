"""Starts DeepSpeed on this machine's accelerator, and says what that device can do."""

import warnings

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from ds_train import distributed
from ds_train.engine import devices
from ds_train.engine.internals import set_up
from ds_train.utils import log, torch_internals

TESTED_DEEPSPEED_VERSIONS = ("0.20.3", "0.20.4")

_device_index = 0


def start(backend: str | None = None, device_setting: str | None = None) -> None:
    """Select this rank's device, join the process group, and start DeepSpeed's communication.

    It is safe to call again. All ranks must call it.
    """
    log.capture(deepspeed.utils.logger.name)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
    set_up.skip_shared_memory_op()

    if is_cpu():
        backend = "gloo"
        distributed.join(backend)
    else:
        backend = backend or get_accelerator().communication_backend_name()
        _join_on_an_accelerator(backend, device_setting)
    devices.warn_of_other_kind(device_setting, device().type)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    set_up.use_long_timeouts()


def _join_on_an_accelerator(backend: str, device_setting: str | None) -> None:
    """Select this rank's GPU, join the process group, and check that no two ranks share a GPU."""
    global _device_index
    _device_index = devices.choose_index(device_setting)
    get_accelerator().set_device(_device_index)
    distributed.join(backend)
    devices.check_choice(device_setting, _device_index)
    devices.tell_deepspeed(_device_index)


def warn_of_untested_version() -> None:
    """Warn if the installed DeepSpeed is not the version that ds-train is tested with."""
    release = deepspeed.__version__.partition("+")[0]  # a build from source adds its commit
    if release not in TESTED_DEEPSPEED_VERSIONS:
        log.log.warning(
            f"DeepSpeed {deepspeed.__version__} is not tested with ds-train, which relies on some of its internals. "
            f"If anything looks wrong: pip install deepspeed=={TESTED_DEEPSPEED_VERSIONS[-1]}"
        )


def is_cpu() -> bool:
    """Return whether training runs on the CPU, and not on a GPU."""
    return get_accelerator().device_name() == "cpu"


def device() -> torch.device:
    """Return the device that this rank trains on."""
    return torch.device(get_accelerator().device_name(_device_index))


def total_memory() -> int:
    """Return the device's memory in bytes."""
    return get_accelerator().total_memory()


def peak_memory() -> int:
    """Return the most bytes that tensors have taken on the GPU so far."""
    return get_accelerator().max_memory_allocated()


def synchronize() -> None:
    """Wait for all of the device's streams."""
    get_accelerator().synchronize()


def is_busy() -> bool:
    """Return whether the GPU has work in its queue.

    Any thread may call it, but it never returns if the driver hangs.
    """
    if is_cpu():
        return False
    return not get_accelerator().current_stream(_device_index).query()


def empty_cache() -> None:
    """Release the unused device memory that torch's allocator has cached."""
    get_accelerator().empty_cache()


def supports_fp16() -> bool:
    """Return whether DeepSpeed can train in fp16 on this device."""
    return bool(get_accelerator().is_fp16_supported())


def has_fast_bf16() -> bool:
    """Return whether the device has instructions for bfloat16. Without them it is many times slower than fp32."""
    if is_cpu():
        return torch_internals.cpu_has_bf16()
    if device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(get_accelerator().is_bf16_supported())
