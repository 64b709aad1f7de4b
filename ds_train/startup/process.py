"""What a process does once, before it has a job."""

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
    """Set up logging, take a device and join the process group, over gloo or NCCL. Safe to call again.

    `device` is a recipe's setting, such as "cpu" or "cuda:1".
    """
    launchers()  # it remembers them, and has to find them while they are alive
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
    """glibc hands each large tensor back to the kernel, and the next step pays a page fault for every page.

    This holds for the whole process and cannot be undone. So the commands do it, and the library only when asked.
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
    # strewn among the freed tensors, would fragment the heap to several times its size.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")


def give_large_blocks_back() -> None:
    """For ZeRO stage 3. Kept in the heap, the weights that it gathers and drops would add up to several models."""
    if _keeps_freed_memory:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)
