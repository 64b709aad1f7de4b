"""Attention whose masks are made once for all blocks, and for `fast`, attention in one fused kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.models.sanm import attention as sanm
from funasr.models.sense_voice import model as sense_voice
from funasr.models.transformer import attention as transformer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ds_train.backends.funasr.replacements.guard import stock_layers
from ds_train.utils import torch_internals
from ds_train.utils.patching import Patches

SELF_ATTENTIONS = (sanm.MultiHeadedAttentionSANM, sense_voice.MultiHeadedAttentionSANM)
_CROSS = sanm.MultiHeadedAttentionCrossAtt
_PLAIN = transformer.MultiHeadedAttention
_RELATIVE = (transformer.RelPositionMultiHeadedAttention, transformer.LegacyRelPositionMultiHeadedAttention)
_STEPS = ("forward", "forward_qkv", "forward_attention")
_ALIGNMENT = 8  # CUDA's kernel copies a bias whose rows do not start at multiples of this

_made_from = WeakIdKeyDictionary()  # by mask


def share_masks(model: nn.Module, patches: Patches) -> None:
    for layer in stock_layers(model, [*SELF_ATTENTIONS, _CROSS, _PLAIN], "forward_attention"):
        patches.wrap(layer, "forward_attention", partial(_weigh_values, layer))


def fuse(model: nn.Module, patches: Patches) -> None:
    forwards: list[tuple[Any, Callable[..., Any]]] = [
        (SELF_ATTENTIONS, _self_attention),
        ([_CROSS], _cross_attention),
        ([_PLAIN], _plain_attention),
        (_RELATIVE, _relative_attention),
    ]
    for kinds, forward in forwards:
        for layer in stock_layers(model, kinds, *_STEPS):
            patches.wrap(layer, "forward", partial(forward, layer))


def has_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Such as a cache or the masks of a streaming model, which are left to FunASR."""
    return any(option is not None and option is not False for option in (*args, *kwargs.values()))


def once(make: Callable[..., Any], mask: Tensor, *arguments: Any) -> Any:
    """`make(mask, *arguments)`, kept while the mask lives unchanged. It must not return a view of the mask."""
    if torch.compiler.is_compiling() or mask.is_inference():
        return make(mask, *arguments)
    made = _made_from.setdefault(mask, {})
    key = (make, torch_internals.version_of(mask), *arguments)
    if key not in made:
        made[key] = make(mask, *arguments)
    return made[key]


# Every mask is (batch, query or 1, key), and is zero where a key is hidden.


def _is_hidden(mask: Tensor) -> Tensor:
    return mask[:, None] == 0


def _weigh_values(
    layer: Any, stock: Callable[..., Any], value: Tensor, scores: Tensor, mask: Any, *args: Any, **kwargs: Any
) -> Any:
    if mask is None or has_options(args, kwargs):
        return stock(value, scores, mask, *args, **kwargs)
    is_hidden = once(_is_hidden, mask)
    weights = scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1).masked_fill(is_hidden, 0.0)
    return _project(layer, layer.dropout(weights) @ value)


def _project(layer: Any, context: Tensor) -> Tensor:
    return layer.linear_out(_heads_joined(context))


def _heads_joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


# The fused forms. Queries, keys and values are (batch, head, time, channel).


def _self_attention(layer: Any, stock: Callable[..., Any], x: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    if has_options(args, kwargs):
        return stock(x, mask, *args, **kwargs)
    batch, time, _ = x.shape
    query, key, value = layer.linear_q_k_v(x).view(batch, time, 3, layer.h, layer.d_k).permute(2, 0, 3, 1, 4).unbind()
    memory = layer.forward_fsmn(_heads_joined(value), mask)
    return _attend(layer, query, key, value, mask) + memory


def _cross_attention(
    layer: Any, stock: Callable[..., Any], x: Tensor, memory: Tensor, memory_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    if has_options(args, kwargs):
        return stock(x, memory, memory_mask, *args, **kwargs)
    query, key, value = layer.forward_qkv(x, memory)
    return _attend(layer, query, key, value, memory_mask)


def _plain_attention(layer: Any, stock: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
    query, key, value = layer.forward_qkv(query, key, value)
    return _attend(layer, query, key, value, mask)


def _relative_attention(
    layer: Any, stock: Any, query: Tensor, key: Tensor, value: Tensor, pos_emb: Tensor, mask: Any
) -> Tensor:
    """What the distance between two frames adds to their score goes in as a bias."""
    query, key, value = layer.forward_qkv(query, key, value)
    distances = layer.linear_pos(pos_emb).unflatten(2, (layer.h, layer.d_k)).permute(0, 2, 3, 1)
    by_distance = (query + layer.pos_bias_v[:, None]) * layer.d_k**-0.5 @ distances
    by_content = (query + layer.pos_bias_u[:, None]).to(key.dtype)
    return _attend(layer, by_content, key, value, mask, layer.rel_shift(by_distance))


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Tensor | None = None) -> Tensor:
    if mask is not None:
        hiding = once(_as_bias, mask, query.dtype)
        bias = hiding if bias is None else bias + hiding
    rate = layer.dropout.p if layer.dropout.training else 0.0
    if rate and query.is_cpu and bias is not None and not torch.compiler.is_compiling() and _is_safe(mask):
        # The CPU's fused kernel has no dropout, and torch's way around that is slower than this.
        scores = torch.add(bias, query @ key.mT, alpha=layer.d_k**-0.5)
        return _project(layer, layer.dropout(scores.softmax(dim=-1)) @ value)
    return _project(layer, functional.scaled_dot_product_attention(query, key, value, bias, rate))


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    batch, queries, keys = mask.shape
    if torch.compiler.is_compiling():  # which lays out tensors by itself
        return torch.where(_is_hidden(mask), -torch.inf, 0.0).to(dtype)
    padded = torch.zeros(batch, 1, queries, keys + -keys % _ALIGNMENT, dtype=dtype, device=mask.device)
    return padded[..., :keys].masked_fill_(_is_hidden(mask), -torch.inf)


def _is_safe(mask: Tensor | None) -> bool:
    """A plain softmax is NaN for a query from which every key is hidden."""
    return mask is None or once(_shows_each_query_a_key, mask)


def _shows_each_query_a_key(mask: Tensor) -> bool:
    return bool(mask.any(dim=-1).all())
