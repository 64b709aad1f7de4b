"""CTC, label smoothing, accuracy and the stats, with lengths and tokens taken from the host."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
from funasr.models.ctc.ctc import CTC
from torch import Tensor, nn
from torch.nn import functional

from ds_train.backends.funasr.replacements import guard
from ds_train.backends.funasr.replacements.guard import is_stock, stock_layers, wrap_helper
from ds_train.model.host_copies import on_host, upload
from ds_train.utils.patching import Patches


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch accuracy, stats, label smoothing and CTC with versions that need fewer device synchronizations."""
    wrap_helper(patches, guard.MODELS, "th_accuracy", _accuracy)
    wrap_helper(patches, guard.MODELS, "force_gatherable", _force_gatherable)
    for layer in _label_smoothing_layers(model):
        patches.replace(layer, "forward", partial(_dense_label_smoothing, layer))
    for layer in filter(is_stock_ctc, model.modules()):
        patches.wrap(layer, "forward", _with_text_on_host)
        patches.wrap(layer, "loss_fn", partial(_ctc_loss, layer))


def smooth_labels_sparsely(model: nn.Module, patches: Patches) -> None:
    """Patch the label smoothing layers to use `cross_entropy`, which builds no dense target distribution."""
    for layer in _label_smoothing_layers(model):
        is_divergence = type(layer.criterion) is nn.KLDivLoss and not layer.criterion.log_target
        if is_divergence and 0 <= _share_of_a_wrong_label(layer) * layer.size < 1:
            patches.replace(layer, "forward", partial(_sparse_label_smoothing, layer))


# Stats


def _accuracy(stock: Callable[..., float], pad_outputs: Tensor, pad_targets: Tensor, ignore_label: int) -> Tensor:
    """Return the token accuracy, like FunASR's `th_accuracy`, but as a tensor on the device."""
    counts = pad_targets != ignore_label
    is_right = pad_outputs.argmax(dim=1).view(pad_targets.shape) == pad_targets
    return ((is_right & counts).sum().double() / counts.sum()).float()


def _force_gatherable(stock: Callable[..., Any], data: Any, device: torch.device) -> Any:
    """Move nested numbers and tensors to the device, with scalars as 1-D tensors, as FunASR does but not blocking."""
    if type(data) is tuple:
        return tuple(_force_gatherable(stock, item, device) for item in data)
    if type(data) is dict:
        return {name: _force_gatherable(stock, item, device) for name, item in data.items()}
    if isinstance(data, int | float):
        data = stock(data, "cpu")
    if isinstance(data, Tensor) and data.is_cpu and not data.requires_grad:
        data = upload(data, torch.device(device))
    return stock(data, device)


# Label smoothing


def _label_smoothing_layers(model: nn.Module) -> Iterator[Any]:
    """Yield the model's label smoothing layers that still have FunASR's tested forward."""
    return stock_layers(model, [LabelSmoothingLoss], "forward")


def _share_of_a_wrong_label(layer: Any) -> float:
    """Return the probability that label smoothing gives to each wrong label."""
    return layer.smoothing / (layer.size - 1)


def _token_count(layer: Any, target: Tensor) -> int:
    """Count the target's tokens, without padding, on the host."""
    return int((on_host(target) != layer.padding_idx).sum())


def _dense_label_smoothing(layer: Any, x: Tensor, target: Tensor) -> Tensor:
    """Compute FunASR's label smoothing loss, bit for bit, without a device synchronization."""
    logits = x.reshape(target.numel(), layer.size)
    labels = target.reshape(-1, 1)
    is_padding = labels == layer.padding_idx
    wanted = torch.full_like(logits, _share_of_a_wrong_label(layer))
    wanted.scatter_(1, labels.masked_fill(is_padding, 0), layer.confidence)
    divergences = layer.criterion(logits.log_softmax(dim=1), wanted)
    total = divergences.masked_fill(is_padding, 0).sum()
    if layer.normalize_length:
        return total / _token_count(layer, target)
    return total / len(x)


def _sparse_label_smoothing(layer: Any, x: Tensor, target: Tensor) -> Tensor:
    """Compute the label smoothing loss without building the dense target distribution.

    The KL divergence from the smoothed labels is their cross-entropy minus their entropy, which is a constant.
    """
    share = _share_of_a_wrong_label(layer)
    cross_entropy = functional.cross_entropy(
        x.reshape(target.numel(), layer.size),
        target.flatten().long(),
        ignore_index=layer.padding_idx,
        reduction="sum",
        label_smoothing=share * layer.size,  # torch spreads it over the right label too
    )
    entropy = _entropy_term(layer.confidence) + (layer.size - 1) * _entropy_term(share)
    tokens = (target != layer.padding_idx).sum()
    return (cross_entropy - entropy * tokens) / (tokens if layer.normalize_length else len(x))


def _entropy_term(probability: float) -> float:
    """Return -p * log(p), which is 0 for p = 0."""
    return -probability * math.log(probability) if probability else 0.0


# CTC


def is_stock_ctc(layer: Any) -> bool:
    """Return whether the layer is FunASR's unmodified CTC, with torch's built-in loss."""
    return is_stock(layer, CTC, "forward", "loss_fn") and layer.ctc_type == "builtin"


def _with_text_on_host(stock: Callable[..., Any], hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Any) -> Any:
    """Call the CTC's forward with the targets and their lengths on the host.

    FunASR cuts each target to its length, which on a device costs one synchronization for each.
    """
    return stock(hs_pad, hlens, on_host(ys_pad), on_host(ys_lens))


def _ctc_loss(
    layer: Any, stock: Callable[..., Tensor], th_pred: Tensor, th_target: Tensor, th_ilen: Tensor, th_olen: Tensor
) -> Tensor:
    """Compute the CTC loss, and fall back to FunASR's function only if some utterance cannot be aligned.

    FunASR runs a whole backward pass to find such utterances, but their infinite losses already show them.
    """
    device = th_pred.device
    labels = upload(on_host(th_target), device)
    frames = on_host(th_ilen).flatten().tolist()  # torch would send a tensor to the device, and read it back
    tokens = on_host(th_olen).flatten().tolist()
    losses = layer.ctc_loss(th_pred.log_softmax(dim=2), labels, frames, tokens)
    count: int | Tensor = th_pred.shape[1]
    if losses.requires_grad and layer.ignore_nan_grad:
        count = losses.isfinite().sum()
        if int(count) < len(losses):
            return stock(th_pred, labels, th_ilen.to(device), th_olen.to(device))
    if layer.reduce:
        return losses.sum() / count
    return losses / count
