"""Attention that adds its mask to the scores. FunASR fills them twice, with a CPU kernel that is not vectorised."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.models.sanm.attention import MultiHeadedAttentionCrossAtt, MultiHeadedAttentionSANM
from funasr.models.sense_voice.model import MultiHeadedAttentionSANM as SenseVoiceAttention
from funasr.models.transformer.attention import MultiHeadedAttention
from torch import nn

from ds_train.patching import Patches

_STOCK_CLASSES = (MultiHeadedAttention, MultiHeadedAttentionSANM, MultiHeadedAttentionCrossAtt, SenseVoiceAttention)
_STOCK_METHODS = {stock.forward_attention for stock in _STOCK_CLASSES}


def use_additive_masks(model: nn.Module, patches: Patches) -> None:
    """A subclass that attends in its own way is left alone."""
    for layer in model.modules():
        if getattr(type(layer), "forward_attention", None) in _STOCK_METHODS:
            patches.wrap(layer, "forward_attention", partial(_attend, layer))


def _attend(
    layer: Any,
    stock_method: Callable[..., Any],
    value: torch.Tensor,
    scores: torch.Tensor,
    mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`scores` are (batch, head, query, key), and `mask` is (batch, query or 1, key)."""
    has_options = any(option is not None and option is not False for option in (*args, *kwargs.values()))
    if has_options or mask is None or _hides_every_key_from_some_query(mask):
        return stock_method(value, scores, mask, *args, **kwargs)

    additive_mask = scores.new_zeros(mask.shape).masked_fill_(mask == 0, -torch.inf)
    weights = (scores + additive_mask[:, None]).softmax(dim=-1)
    context = layer.dropout(weights) @ value
    heads_joined = context.transpose(1, 2).flatten(2)
    return layer.linear_out(heads_joined)


def _hides_every_key_from_some_query(mask: torch.Tensor) -> bool:
    """The softmax would be NaN there."""
    return not mask.any(dim=-1).all()
