"""SpecAugment with the same random draws as FunASR, and one device synchronization for each kind of mask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from funasr.models.specaug.time_warp import TimeWarp
from torch import Tensor, nn

from ds_train.backends.funasr.replacements.guard import stock_layers, wrap_helper
from ds_train.model.host_copies import on_host
from ds_train.utils.patching import Patches


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch SpecAugment's masking and time warping with the versions here."""
    for name in ("mask_along_axis", "mask_along_axis_lfr"):
        wrap_helper(patches, ["funasr.models.specaug.mask_along_axis"], name, _mask_bands)
    for layer in stock_layers(model, [TimeWarp], "forward"):
        patches.wrap(layer, "forward", _warp_by_lengths_on_host)


def _warp_by_lengths_on_host(stock: Callable[..., Any], x: Tensor, x_lengths: Tensor | None = None) -> Any:
    """Run FunASR's time warp with the lengths on the host, so that it does not synchronize for each utterance."""
    if x_lengths is None:
        return stock(x)
    warped, _ = stock(x, on_host(x_lengths))
    return warped, x_lengths


def _mask_bands(stock: Callable[..., Any], spec: Tensor, spec_lengths: Any, *args: Any, **options: Any) -> Any:
    """Zero random bands of time or frequency in place, like FunASR's `mask_along_axis`.

    Unusual arguments are passed on to FunASR's function.
    """
    is_usual = spec.dim() == 3 and not spec.requires_grad and options.get("dim") in (1, 2)
    if args or not (is_usual and options.get("replace_with_zero")):
        return stock(spec, spec_lengths, *args, **options)

    dim = options["dim"]
    is_masked = _draw_bands(spec, dim, options["mask_width_range"], options["num_mask"], options.get("lfr_rate", 1))
    other_dim = 3 - dim
    return spec.masked_fill_(is_masked.unsqueeze(other_dim), 0.0), spec_lengths


def _draw_bands(spec: Tensor, dim: int, width_range: Sequence[int], count: int, repeats: int) -> Tensor:
    """Draw `count` random bands along `dim` for each utterance, and return them as a (batch, position) mask.

    The axis consists of `repeats` stacked frames, and each of them gets the same bands.
    """
    size = spec.shape[dim]
    period = size // repeats
    shape = (len(spec), count, 1, 1)
    widths = torch.randint(width_range[0], width_range[1], shape, device=spec.device)
    starts = torch.randint(0, max(1, period - int(widths.max())), shape, device=spec.device)

    positions = torch.arange(size, device=spec.device)
    frame_starts = period * torch.arange(repeats, device=spec.device)
    into_band = positions - frame_starts[:, None] - starts
    is_in_band = (into_band >= 0) & (into_band < widths)
    return is_in_band.flatten(1, 2).any(dim=1)
