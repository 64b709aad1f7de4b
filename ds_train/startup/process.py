"""Sets up a process once, before it has a job: logging, the device, the process group and the memory allocator."""

import ctypes
import os
import platform

from ds_train.loop.stopping import launchers
from ds_train.utils import log

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_DEFAULT_MMAP_MAX = 65536
_DEFAULT_MMAP_THRESHOLD = 2**17

_keeps_freed_memory = False


def start_process(*, keep_freed_memory: bool, device: str | None = None, dist_backend: str | None = None) -> None:
    """Set up logging, take a device and join the process group. It is safe to call again.

    Args:
        keep_freed_memory: On CPU, call `make_allocator_keep_freed_memory`.
        device: A recipe's `device`, such as "cpu" or "cuda:1". By default each rank takes its own GPU, if there is one.
        dist_backend: The process group's back end, such as "gloo" or "nccl". By default it is chosen for the device.
    """
    launchers()  # the result is cached, because the launcher processes can be found only while they are alive
    log.set_up()
    if device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    log.announce_import("deepspeed", "DeepSpeed")
    with log.quietly():
        from ds_train.engine import runtime  # not earlier: DeepSpeed chooses its accelerator as it is imported

    runtime.warn_of_untested_version()
    if keep_freed_memory and runtime.is_cpu():
        make_allocator_keep_freed_memory()
    runtime.start(dist_backend, device)


def make_allocator_keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, which speeds up training on CPU, and shrink the CPU kernel caches.

    By default glibc returns each large tensor to the kernel, and the next step pays a page fault for every page. The
    change affects the whole process, so the commands make it and the library only on request. Nothing is changed if the
    user has set a `MALLOC_M*` variable.
    """
    user_has_chosen = any(name.startswith("MALLOC_M") for name in os.environ)
    if user_has_chosen or platform.libc_ver()[0] != "glibc":
        return
    global _keeps_freed_memory
    _keeps_freed_memory = True
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # Each batch has a new shape, for which oneDNN and torch cache new kernels. Their default of 1,024 entries,
    # scattered among the freed tensors, would fragment the heap to several times its size.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")


def give_large_blocks_back() -> None:
    """Make glibc return large freed blocks to the kernel again, if `make_allocator_keep_freed_memory` stopped that.

    ZeRO stage 3 gathers and frees weights all the time, and in the heap they would add up to several copies of the
    model.
    """
    if _keeps_freed_memory:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)
