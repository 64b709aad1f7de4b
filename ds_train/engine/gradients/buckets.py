"""Averages gradients at stage 0, during backward. DeepSpeed's own way waits for its end, and copies them all."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn


@dataclass(frozen=True)
class _Sent:
    """A bucket whose all-reduce has been started."""

    parameters: list[nn.Parameter]
    values: torch.Tensor  # their gradients, end to end
    work: dist.Work


class BucketReducer:
    """A `Reducer` that moves gradients into flat buckets, and averages each in the background as soon as it is full."""

    def __init__(self, group: dist.ProcessGroup, bucket_size: int, dtype: torch.dtype) -> None:
        """`bucket_size` counts elements, and `dtype` is the type in which gradients are sent."""
        self._group = group
        self._bucket_size = bucket_size
        self._dtype = dtype
        self._filling: dict[nn.Parameter, torch.Tensor] = {}
        self._elements = 0
        self._sent: list[_Sent] = []

    def begin(self, *, is_last: bool) -> None:
        """Do nothing: a round needs no preparation here."""
        pass

    def bytes_to_add(self, parameter: nn.Parameter) -> int:
        """Return the bytes of the bucket that adding this parameter would send, or 0 if it would not fill one."""
        elements = self._elements + parameter.numel()
        if elements < self._bucket_size:
            return 0
        return elements * self._dtype.itemsize

    def add(self, parameter: nn.Parameter) -> None:
        """Move a parameter's gradient into the current bucket, and send the bucket if it is full."""
        assert parameter.grad is not None
        self._filling[parameter] = parameter.grad
        parameter.grad = None
        self._elements += parameter.numel()
        if self._elements >= self._bucket_size:
            self._send()

    def finish(self) -> None:
        """Send the last bucket, wait for all of them, and give each parameter its averaged gradient."""
        if self._filling:
            self._send()
        while self._sent:
            bucket = self._sent.pop(0)
            bucket.work.wait()
            sizes = [parameter.numel() for parameter in bucket.parameters]
            for parameter, gradient in zip(bucket.parameters, bucket.values.split(sizes), strict=True):
                parameter.grad = gradient.view_as(parameter).to(parameter.dtype)

    def discard(self) -> None:
        """Forget the buckets of the current step, both filling and sent."""
        self._filling.clear()
        self._elements = 0
        self._sent.clear()

    def _send(self) -> None:
        """Flatten the current bucket, and start its all-reduce in the background."""
        values = torch.cat([gradient.detach().flatten() for gradient in self._filling.values()])
        values = values.div_(self._group.size()).to(self._dtype)
        work = dist.all_reduce(values, group=self._group, async_op=True)
        self._sent.append(_Sent(list(self._filling), values, work))
        self._filling.clear()
        self._elements = 0
