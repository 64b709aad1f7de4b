"""NCCL, as gloo groups that accept only what NCCL does: contiguous tensors on this rank's device."""

import ctypes
import functools
import inspect
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.simulated_cuda import counting

_DEFAULT_TIMEOUT = timedelta(minutes=10)  # NCCL's, which is shorter than gloo's
_COLLECTIVES = (
    "all_reduce broadcast reduce all_gather all_gather_into_tensor all_gather_single "
    "reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all_single"
).split()

_gloo_groups = set()  # those that were asked for as gloo


def install():
    _replace("init_process_group", _init_process_group)
    _replace("new_group", _new_group)
    _replace("get_backend", _get_backend)
    _replace("barrier", _barrier)
    for name in _COLLECTIVES:
        if hasattr(c10d, name):  # some are new in torch
            _replace(name, _collective)
    dist.is_nccl_available = lambda: True


def _replace(name, replacement):
    """The replacement is given torch's function, and the call's arguments by name."""
    real = getattr(c10d, name)
    signature = inspect.signature(real)

    @functools.wraps(real)
    def function(*args, **kwargs):
        return replacement(real, signature.bind(*args, **kwargs).arguments)

    setattr(dist, name, function)


def _is_nccl(group):
    return (group or dist.group.WORLD) not in _gloo_groups


def _over_gloo(arguments, is_nccl):
    arguments = arguments | {"backend": "gloo", "device_id": None}
    if is_nccl and arguments.get("timeout") is None:
        arguments["timeout"] = _DEFAULT_TIMEOUT
    return arguments


def _init_process_group(real, arguments):
    is_nccl = arguments.get("backend") != "gloo"
    real(**_over_gloo(arguments, is_nccl))
    if not is_nccl:
        _gloo_groups.add(dist.group.WORLD)


def _new_group(real, arguments):
    backend = arguments.get("backend") or dist.get_backend()
    is_nccl = backend != "gloo"
    group = real(**_over_gloo(arguments, is_nccl))
    if not is_nccl:
        _gloo_groups.add(group)
    return group


def _get_backend(real, arguments):
    real(**arguments)  # it raises if there is no such group
    if _is_nccl(arguments.get("group")):
        return "nccl"
    return "gloo"


def _barrier(real, arguments):
    counting.note("sync", "barrier")
    c10d.all_reduce(torch.zeros(1), group=arguments.get("group"))  # torch's own barrier would use the device


class _FinishedWork:
    def wait(self, timeout=None):
        return True

    def is_completed(self):
        return True


def _collective(real, arguments):
    name = real.__name__
    tensors = _tensors_in(list(arguments.values()))
    if _is_nccl(arguments.get("group")):
        for tensor in tensors:
            _check_for_nccl(tensor, name)
        counting.note("nccl", name)
    elif any(tensor.is_cuda for tensor in tensors):
        counting.note("sync", f"gloo {name}")

    on_host = {key: _host_view(value) for key, value in arguments.items()}
    real(**on_host | {"async_op": False})
    if arguments.get("async_op"):
        return _FinishedWork()
    return None


def _tensors_in(value):
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    if isinstance(value, torch.Tensor):
        return [value]
    return []


def _check_for_nccl(tensor, name):
    if not tensor.is_cuda:
        raise RuntimeError(f"No backend type associated with device type cpu ({name})")
    own_index = torch.cuda.current_device()
    if tensor.device.index != own_index:
        raise RuntimeError(f"{name} was given a tensor on {tensor.device}, but this rank's device is cuda:{own_index}")
    if not tensor.is_contiguous():
        raise ValueError(f"Tensors must be contiguous ({name})")


def _host_view(value):
    """A device tensor's own memory as a host tensor, for gloo to read and write."""
    if isinstance(value, list):
        return [_host_view(item) for item in value]
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    last_offset = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    byte_count = (last_offset + 1) * value.element_size()
    memory = (ctypes.c_char * byte_count).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())
