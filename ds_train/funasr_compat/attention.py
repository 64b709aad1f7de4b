"""Attention that adds its mask to the scores. FunASR fills them twice, with a CPU kernel that is not vectorised."""

from functools import partial
from typing import Any

import torch
from funasr.models.sanm.attention import MultiHeadedAttentionCrossAtt, MultiHeadedAttentionSANM
from funasr.models.sense_voice.model import MultiHeadedAttentionSANM as SenseVoiceAttention
from funasr.models.transformer.attention import MultiHeadedAttention
from torch import nn

_KINDS = (MultiHeadedAttention, MultiHeadedAttentionSANM, MultiHeadedAttentionCrossAtt, SenseVoiceAttention)
_STOCK = {kind.forward_attention for kind in _KINDS}


def use_additive_masks(model: nn.Module) -> bool:
    """Whether any layer has changed. A subclass that attends in its own way is left alone."""
    layers: list[Any] = [layer for layer in model.modules() if getattr(type(layer), "forward_attention", 0) in _STOCK]
    for layer in layers:
        layer.forward_attention = partial(_attend, layer)
    return bool(layers)


def _attend(layer: Any, value: torch.Tensor, scores: torch.Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """`scores` are (batch, head, query, key), and `mask` is (batch, query or 1, key)."""
    has_options = any(option is not None and option is not False for option in (*args, *kwargs.values()))
    # For a query that may see no key at all, the softmax would be NaN.
    if has_options or mask is None or not mask.any(dim=-1).all():
        return type(layer).forward_attention(layer, value, scores, mask, *args, **kwargs)
    barrier = scores.new_zeros(mask.shape).masked_fill_(mask == 0, -torch.inf)
    weights = layer.dropout((scores + barrier[:, None]).softmax(dim=-1))
    return layer.linear_out((weights @ value).transpose(1, 2).flatten(2))
