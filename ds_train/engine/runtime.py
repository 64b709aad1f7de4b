"""Starts DeepSpeed on this machine's accelerator."""

import ctypes
import os
import platform
import warnings

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from ds_train import distributed, log
from ds_train.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def start(backend: str | None = None) -> None:
    """Join the process group. Safe to call again."""
    log.capture(deepspeed.utils.logger.name)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
    # On CPU DeepSpeed would otherwise compile a shared-memory op, which training does not use. Merely reading
    # this table would probe every op with the compiler.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    accelerator = get_accelerator()
    if is_cpu():
        backend = "gloo"
        keep_freed_memory()
    elif distributed.local_rank() >= accelerator.device_count():
        raise UserError(
            f"local rank {distributed.local_rank()} has no device: {accelerator.device_count()} are visible"
        )
    accelerator.set_device(distributed.local_rank())
    backend = backend or accelerator.communication_backend_name()
    distributed.initialize(backend)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step pays a page fault for every page."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_M") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Each batch has a new shape, for which oneDNN and torch cache new kernels. Their default of 1,024 entries,
        # strewn among the freed tensors, would fragment the heap to several times its size.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")


def is_cpu() -> bool:
    return get_accelerator().device_name() == "cpu"


def device() -> torch.device:
    return torch.device(get_accelerator().device_name(distributed.local_rank()))


def total_memory() -> int:
    return get_accelerator().total_memory()


def empty_cache() -> None:
    get_accelerator().empty_cache()


def supports_fp16() -> bool:
    return bool(get_accelerator().is_fp16_supported())


def has_fast_bf16() -> bool:
    """Without the instructions, bfloat16 is emulated and many times slower than fp32."""
    if is_cpu():
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(get_accelerator().is_bf16_supported())
