"""Small changes to a built model, so that it trains right in mixed precision and under ZeRO stage 3, or faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
from funasr.models.contextual_paraformer.model import ContextualParaformer
from funasr.models.ctc.ctc import CTC
from torch import nn

from ds_train.engine import runtime
from ds_train.funasr_compat.attention import use_additive_masks
from ds_train.log import log
from ds_train.task import map_tensors


def prepare_for_engine(model: nn.Module, *, fast: bool = False) -> None:
    if fast and runtime.is_cpu() and use_additive_masks(model):
        log.info("fast: additive attention masks")
    for module in list(model.modules()):
        if isinstance(module, ContextualParaformer):  # it squeezes the lengths of a batch of one down to scalars
            for name in ("encode", "_calc_ctc_loss", "_calc_att_clas_loss"):
                setattr(module, name, partial(_with_lengths_as_vectors, getattr(module, name)))
        if isinstance(module, CTC):
            _prepare_ctc(module)
        # FunASR's own fp32 blocks cover CUDA only, and leave their inputs in half precision.
        if isinstance(module, CTC | LabelSmoothingLoss) or type(module).__name__.endswith(
            ("Predictor", "PredictorV2", "PredictorV3")
        ):
            module.forward = partial(_in_fp32, module.forward, keep_autocast=isinstance(module, CTC))


def _with_lengths_as_vectors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*map_tensors(args, torch.atleast_1d), **kwargs)


def _prepare_ctc(ctc: Any) -> None:
    if isinstance(ctc.ctc_loss, nn.CTCLoss):
        # FunASR calls the loss's grad_fn to find bad samples; stage 3 wraps a submodule's output in its own.
        loss = ctc.ctc_loss
        del ctc.ctc_loss
        ctc.ctc_loss = loss.forward
    ctc.loss_fn = partial(_in_fp32, ctc.loss_fn)


def _in_fp32(function: Callable[..., Any], *args: Any, keep_autocast: bool = False, **kwargs: Any) -> Any:
    args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
    if keep_autocast or not (args and isinstance(args[0], torch.Tensor)):
        return function(*args, **kwargs)
    with torch.autocast(args[0].device.type, enabled=False):
        return function(*args, **kwargs)
