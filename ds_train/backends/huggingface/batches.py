"""Joins the inputs of single utterances into a batch."""

from collections.abc import Collection, Mapping, Sequence

import torch

PADDING_LABEL = -100

Inputs = dict[str, torch.Tensor]  # a model's keyword arguments; the first dimension of each is the batch


def joined(items: Sequence[Mapping[str, torch.Tensor]], padded_on_the_left: Collection[str] = ()) -> Inputs:
    """Return one batch of the items, in which every tensor is padded to the largest: with zeros, or `PADDING_LABEL`."""
    batch = {}
    for name in items[0]:
        tensors = [item[name] for item in items]
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        value = PADDING_LABEL if name == "labels" else 0
        batch[name] = torch.cat([_padded(tensor, shape, value, name in padded_on_the_left) for tensor in tensors])
    return batch


def _padded(tensor: torch.Tensor, shape: list[int], value: int, on_the_left: bool) -> torch.Tensor:
    """Return the tensor padded to this shape, which leaves out its first dimension."""
    widths: list[int] = []
    for size, wanted in zip(tensor.shape[1:], shape, strict=True):
        widths[:0] = (wanted - size, 0) if on_the_left else (0, wanted - size)
    return torch.nn.functional.pad(tensor, widths, value=value)
