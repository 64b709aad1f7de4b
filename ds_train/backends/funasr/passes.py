"""The passes that FunASR's models need to train correctly in mixed precision and at ZeRO stage 3, or faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
from funasr.models.contextual_paraformer.model import ContextualParaformer
from funasr.models.ctc.ctc import CTC
from torch import nn

from ds_train.backends.funasr import internals, replacements
from ds_train.model.fast_layers import CHANNELS_LAST_1D, CHANNELS_LAST_2D, ONEDNN_LINEAR
from ds_train.model.passes import Pass
from ds_train.task import map_tensors
from ds_train.utils.patching import Patches

_PREDICTOR_SUFFIXES = ("Predictor", "PredictorV2", "PredictorV3")
_MODULES_FOR_ANY_LAYOUT = ("Conv2dSubsampling", "ConvolutionModule", "ConvolutionalSpatialGatingUnit")


def _allow_batches_of_one(model: nn.Module, patches: Patches) -> None:
    """Patch ContextualParaformer so that it accepts a batch of one utterance.

    It squeezes the lengths of such a batch to scalars, and then fails on them.
    """
    for module in model.modules():
        if isinstance(module, ContextualParaformer):
            for method in internals.CONTEXTUAL_METHODS:
                patches.wrap(module, method, _with_scalars_as_vectors)


def _with_scalars_as_vectors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function with each scalar tensor in `args` reshaped to one dimension."""
    return function(*map_tensors(args, torch.atleast_1d), **kwargs)


def _make_ctc_safe_at_stage_3(model: nn.Module, patches: Patches) -> None:
    """Patch each CTC layer to call its loss without module hooks, which break FunASR's code at ZeRO stage 3."""
    for module in model.modules():
        if isinstance(module, CTC) and isinstance(module.ctc_loss, nn.CTCLoss):
            internals.bypass_ctc_loss_module(module, patches)


def _keep_losses_in_fp32(model: nn.Module, patches: Patches) -> None:
    """Patch the losses and Paraformer's predictor to run in fp32 under mixed precision.

    FunASR's own fp32 blocks work only on CUDA, and leave their inputs in half precision.
    """
    for module in model.modules():
        if isinstance(module, CTC):
            patches.wrap(module, "forward", _with_fp32_inputs)  # its projection may still run under autocast
            patches.wrap(module, "loss_fn", _in_fp32)
        elif isinstance(module, LabelSmoothingLoss) or type(module).__name__.endswith(_PREDICTOR_SUFFIXES):
            patches.wrap(module, "forward", _in_fp32)


def _in_fp32(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function with autocast off, and with its floating-point tensors cast to fp32."""
    if not (args and isinstance(args[0], torch.Tensor)):
        return _with_fp32_inputs(function, *args, **kwargs)  # no tensor shows the device type for autocast
    with torch.autocast(args[0].device.type, enabled=False):
        return _with_fp32_inputs(function, *args, **kwargs)


def _with_fp32_inputs(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function with its floating-point tensors cast to fp32. Autocast is left as it is."""
    return function(*map_tensors(args, _to_fp32), **map_tensors(kwargs, _to_fp32))


def _to_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """Cast a floating-point tensor to fp32, and return any other tensor unchanged."""
    if tensor.is_floating_point():
        return tensor.float()
    return tensor


def _autocast_half_llm(model: nn.Module, patches: Patches) -> None:
    """Patch an LLM with `llm_dtype: fp32` to run under autocast if its weights are in half precision.

    FunASR turns autocast off for such an LLM, although DeepSpeed may have cast its weights.
    """
    for module in model.modules():
        llm = getattr(module, "llm", None)
        if isinstance(llm, nn.Module) and getattr(module, "llm_dtype", None) == "fp32":
            patches.wrap(llm, "forward", partial(_in_the_dtype_of, next(llm.parameters())))


def _in_the_dtype_of(weight: torch.Tensor, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `forward` under autocast to the dtype of `weight`, or without autocast if that is fp32."""
    if weight.dtype == torch.float32:
        return forward(*args, **kwargs)
    with torch.autocast(weight.device.type, weight.dtype, cache_enabled=False):
        return forward(*args, **kwargs)


def _is_funasrs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("funasr.")


def _takes_any_layout(module: nn.Module) -> bool:
    """Return whether this is one of FunASR's modules that work with any layout of their convolutions' results."""
    return _is_funasrs(module) and type(module).__name__.startswith(_MODULES_FOR_ANY_LAYOUT)


PASSES = (
    *replacements.EXACT,
    Pass("batches of one", _allow_batches_of_one),
    Pass("CTC for stage 3", _make_ctc_safe_at_stage_3),
    Pass("fp32 islands", _keep_losses_in_fp32),
    Pass("autocast for a half LLM", _autocast_half_llm),
)
FAST_PASSES = (
    *replacements.FAST,
    CHANNELS_LAST_2D.only_within(_takes_any_layout),
    CHANNELS_LAST_1D.only_within(_takes_any_layout),
    ONEDNN_LINEAR.only_within(_is_funasrs),
)
