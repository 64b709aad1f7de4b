"""Half-precision products on a CPU that has no instructions for them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ds_train import torch_internals
from ds_train.task import map_tensors

_aten = torch.ops.aten
_PRODUCTS = {op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.convolution, _aten.convolution_backward)}


class ProductsThroughFp32(torch_internals.DispatchMode):
    """Half inputs, fp32 sums and a half result, as the hardware does it. torch's own fall-back is far slower."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in _PRODUCTS or args[0].dtype != self._dtype:
            return op(*args, **kwargs)
        result = op(*map_tensors(args, torch.Tensor.float), **kwargs)
        return map_tensors(result, lambda tensor: tensor.to(self._dtype))


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype == torch.float32 or device.type != "cpu":
        return False
    if dtype == torch.bfloat16:
        return not torch_internals.cpu_has_bf16()
    return not torch_internals.cpu_has_fp16()


def emulate_if_needed(dtype: torch.dtype, device: torch.device) -> AbstractContextManager:
    """To be entered around a forward or a backward."""
    if is_emulated(dtype, device):
        return ProductsThroughFp32(dtype)
    return nullcontext()
