"""Keeps CPU copies of a batch's lengths and tokens, because reading a GPU tensor waits until the GPU is idle."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ds_train.utils import torch_internals

_INTEGERS = (torch.int32, torch.int64)

# For a tensor on a device: its version, and what it held then.
_copies = WeakIdKeyDictionary()


def input_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Return a batch's tensor on the device, without waiting for the copy. Of an integer tensor, a CPU copy is kept."""
    if tensor.is_cpu and tensor.dtype in _INTEGERS and tensor.layout == torch.strided:
        return upload(tensor, device)
    return tensor.to(device, non_blocking=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a CPU tensor's copy on the device, without waiting, and remember its values for `on_host`.

    If the device is the CPU, return the tensor itself.
    """
    if device.type == "cpu":
        return tensor
    own_copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    uploaded = own_copy.to(device, non_blocking=True)
    if not uploaded.is_inference():
        _copies[uploaded] = (torch_internals.version_of(uploaded), own_copy)
    return uploaded


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values on the CPU, from a remembered copy if it has not been written to since.

    The result must not be changed.
    """
    if tensor.is_cpu:
        return tensor
    whole = torch_internals.base_of(tensor)
    if whole.is_inference() or not whole.is_contiguous() or whole.dtype != tensor.dtype:
        return tensor.cpu()

    version, copy = _copies.get(whole, (None, None))
    if version != torch_internals.version_of(whole):
        copy = whole.cpu()
        _copies[whole] = (torch_internals.version_of(whole), copy)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - whole.storage_offset())
