"""Batched versions of Paraformer's sampler and CIF, with one device synchronization each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.models.paraformer import cif_predictor
from funasr.models.paraformer.model import Paraformer
from torch import Tensor, nn
from torch.nn.functional import pad

from ds_train.backends.funasr import internals
from ds_train.backends.funasr.cif import Fired
from ds_train.backends.funasr.replacements.guard import is_tested, stock_layers
from ds_train.backends.funasr.replacements.masks import length_mask
from ds_train.model.host_copies import on_host, upload
from ds_train.utils.patching import Patches


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch Paraformer's sampler and CIF with the batched versions."""
    for paraformer in stock_layers(model, [Paraformer], "sampler"):
        patches.replace(paraformer, "sampler", partial(_sample, paraformer))
    if is_tested(internals.original_cif()) and is_tested(cif_predictor.cif_wo_hidden_v1):
        patches.wrap(cif_predictor, "cif_v1", _integrate_and_fire)


def _sample(
    model: Any,
    encoder_out: Tensor,
    encoder_out_lens: Tensor,
    ys_pad: Tensor,
    ys_pad_lens: Tensor,
    pre_acoustic_embeds: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run Paraformer's glancing sampler: replace some acoustic embeddings with those of the true tokens.

    The more tokens a first decoding gets wrong, the more are replaced. Return the mixed embeddings and the first
    decoding's logits.
    """
    is_token = length_mask(ys_pad_lens)
    tokens = ys_pad * is_token
    if model.share_embedding:
        truth = model.decoder.output_layer.weight[tokens]
    else:
        truth = model.decoder.embed(tokens)

    with torch.no_grad():
        logits = model.decoder(encoder_out, encoder_out_lens, pre_acoustic_embeds, ys_pad_lens)[0]
    is_wrong = (logits.argmax(dim=-1) != ys_pad) & (ys_pad != model.ignore_id)
    counts = (is_wrong.sum(dim=1).float() * model.sampling_ratio).long()
    is_hidden = _clear_random_tokens(on_host(ys_pad) != model.ignore_id, counts.tolist())
    is_hidden = upload(is_hidden, ys_pad.device)[:, :, None]

    mixed = pre_acoustic_embeds.masked_fill(~is_hidden, 0) + truth.masked_fill(is_hidden, 0)
    return mixed * is_token[:, :, None], logits * is_token[:, :, None]


def _clear_random_tokens(is_token: Tensor, counts: list[int]) -> Tensor:
    """Return a copy of the token mask with `counts[row]` random tokens of each row set to False."""
    remains = is_token.clone()
    for row, length, count in zip(remains, is_token.sum(dim=1).tolist(), counts, strict=True):
        if count > 0:
            row[torch.randperm(length)[:count]] = False
    return remains


def _integrate_and_fire(stock: Callable[..., Fired], hidden: Tensor, alphas: Tensor, threshold: float) -> Fired:
    """Run CIF for a whole batch, and return the token embeddings and each frame's integral.

    Sums are taken in FunASR's order, so the results are bit-identical. As in FunASR, the threshold is always 1. Inputs
    that are not fp32, or that give no token, go to FunASR's function.
    """
    if not hidden.dtype == alphas.dtype == torch.float32:
        return stock(hidden, alphas, threshold)
    slots = int(alphas.detach().sum(dim=-1).round().int().max())
    if slots < 1:
        return stock(hidden, alphas, threshold)

    mass = alphas.cumsum(dim=1, dtype=torch.float64).float()
    whole_tokens = mass.detach().floor()
    fires = whole_tokens > _shift_right(whole_tokens)
    integrals = fires.float() + mass - whole_tokens
    frames, has_fired = _frames_that_fire(fires, slots)

    in_each_channel = frames[:, :, None].expand(-1, -1, hidden.shape[2])
    so_far = (alphas[:, :, None] * hidden).cumsum(dim=1).gather(1, in_each_channel)
    excess = (integrals - integrals.detach().floor()).gather(1, frames)
    passed_on = excess[:, :, None] * hidden.gather(1, in_each_channel)
    embeddings = so_far - _shift_right(so_far) + _shift_right(passed_on) - passed_on
    return embeddings.where(has_fired[:, :, None], 0.0), integrals


def _frames_that_fire(fires: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Return, for each utterance and token slot, the frame at which that token fires, and whether it fires at all."""
    fired_so_far = fires.cumsum(dim=1)
    numbers = torch.arange(1, slots + 1, device=fires.device).repeat(len(fires), 1)
    frames = torch.searchsorted(fired_so_far, numbers)
    length = fires.shape[1]
    return frames.clamp(max=length - 1), frames < length


def _shift_right(values: Tensor) -> Tensor:
    """Shift the values one step later along dimension 1, with zeros in the first place."""
    later_dimensions = (0, 0) * (values.dim() - 2)
    return pad(values, (*later_dimensions, 1, -1))
