"""Half-precision products on a CPU that has no instructions for them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_train.engine import runtime

_aten = torch.ops.aten
_PRODUCTS = {op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.convolution, _aten.convolution_backward)}


class _ThroughFp32(TorchDispatchMode):
    """Half inputs, fp32 sums and a half result, as the hardware does it. torch's own fall-back is far slower."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in _PRODUCTS or args[0].dtype != self._dtype:
            return op(*args, **kwargs or {})
        result = op(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs or {})
        if isinstance(result, tuple):
            return tuple(None if part is None else part.to(self._dtype) for part in result)
        return result.to(self._dtype)


def is_emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.float32 or not runtime.is_cpu():
        return False
    return not (runtime.has_fast_bf16() if dtype == torch.bfloat16 else torch.ops.mkldnn._is_mkldnn_fp16_supported())


def fast_products(dtype: torch.dtype) -> AbstractContextManager:
    """Around a forward or a backward."""
    return _ThroughFp32(dtype) if is_emulated(dtype) else nullcontext()
