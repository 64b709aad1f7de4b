"""Builds masks, position encodings and decoder targets without a device synchronization."""

from collections.abc import Callable
from typing import Any

import torch
from funasr.models.sense_voice import model as sense_voice
from funasr.models.transformer import embedding
from torch import Tensor, nn
from torch.nn.functional import pad

from ds_train.backends.funasr.replacements import guard
from ds_train.backends.funasr.replacements.guard import stock_layers, wrap_helper
from ds_train.model.host_copies import on_host, upload
from ds_train.utils.patching import Patches

_POSITION_ENCODERS = (embedding.SinusoidalPositionEncoder, sense_voice.SinusoidalPositionEncoder)


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch FunASR's mask helpers, `add_sos_eos` and sinusoidal position encoders with the versions here."""
    modules = (*guard.MODELS, *guard.ENCODERS, *guard.DECODERS, *guard.NORMALIZERS)
    wrap_helper(patches, modules, "make_pad_mask", _padding_mask)
    wrap_helper(patches, modules, "sequence_mask", _sequence_mask)
    wrap_helper(patches, modules, "add_sos_eos", _add_sos_eos)
    for layer in stock_layers(model, _POSITION_ENCODERS, "forward", "encode"):
        patches.wrap(layer, "forward", _PositionCache(layer).add)


def length_mask(lengths: Tensor, size: int | Tensor | None = None) -> Tensor:
    """Return a mask that is True where a position is within its row's length.

    `size` is the mask's width, which is the longest length by default.
    """
    if size is None:
        size = on_host(lengths).max()
    return torch.arange(int(size), device=lengths.device) < lengths[..., None]


def _padding_mask(
    stock: Callable[..., Tensor], lengths: Any, xs: Tensor | None = None, length_dim: int = -1, maxlen: Any = None
) -> Tensor:
    """Return a mask that is True at padding, like FunASR's `make_pad_mask`, but built on the device.

    FunASR reads the lengths, builds the mask on the host, and copies it back.
    """
    if not (isinstance(lengths, Tensor) and lengths.dim() == 1 and not lengths.is_floating_point()):
        return stock(lengths, xs, length_dim, maxlen)
    if xs is None and length_dim != 0:
        return ~length_mask(lengths, maxlen)
    if xs is not None and (xs.dim(), length_dim, maxlen, xs.device) == (3, 1, None, lengths.device):
        return (~length_mask(lengths, xs.shape[1]))[:, :, None].expand_as(xs)
    return stock(lengths, xs, length_dim, maxlen)


def _sequence_mask(
    stock: Callable[..., Tensor], lengths: Tensor, maxlen: Any = None, dtype: Any = torch.float32, device: Any = None
) -> Tensor:
    """Return a mask that is 1 within each length, like FunASR's `sequence_mask`, without a synchronization."""
    if lengths.is_floating_point():
        return stock(lengths, maxlen, dtype, device)
    return length_mask(lengths, maxlen).to(device=device, dtype=dtype)


def _add_sos_eos(
    stock: Callable[..., Any], ys_pad: Tensor, sos: int, eos: int, ignore_id: int
) -> tuple[Tensor, Tensor]:
    """Return the decoder's inputs (with `sos` first) and targets (with `eos` last), like FunASR's `add_sos_eos`."""
    text = on_host(ys_pad)
    is_token = text != ignore_id
    lengths = is_token.sum(dim=1)
    if not torch.equal(is_token, length_mask(lengths, text.shape[1])):  # padding in the middle of a text
        return stock(ys_pad, sos, eos, ignore_id)

    longest = int(lengths.max())
    inputs = pad(text.where(is_token, eos)[:, :longest], (1, 0), value=sos)
    targets = pad(text[:, :longest], (0, 1), value=ignore_id).scatter_(1, lengths[:, None], eos)
    return upload(inputs, ys_pad.device), upload(targets, ys_pad.device)


class _PositionCache:
    """A cache of sinusoidal position encodings. It keeps the longest table, and slices it for shorter inputs."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._table = torch.empty(1, 0, 0)

    def add(self, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Return `x` plus its position encodings, and grow the cached table if needed."""
        if x.dtype != torch.float32:  # a half-precision table depends on autocast
            return stock(x)
        _, length, depth = x.shape
        _, known_length, known_depth = self._table.shape
        if length > known_length or (depth, x.device) != (known_depth, self._table.device):
            with_room_to_grow = torch.arange(1, 2 * length + 1, device=x.device)
            self._table = self._layer.encode(with_room_to_grow[None], depth, torch.float32)
        return x + self._table[:, :length]
