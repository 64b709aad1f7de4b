"""Attention that computes its masks once for all blocks and, as a faster layer, uses one fused kernel."""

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

_cache_by_mask = WeakIdKeyDictionary()  # for each mask, the values that were computed from it


def share_masks(model: nn.Module, patches: Patches) -> None:
    """Patch the attention layers to convert each mask once, and share the result among all blocks."""
    for layer in stock_layers(model, [*SELF_ATTENTIONS, _CROSS, _PLAIN], "forward_attention"):
        patches.wrap(layer, "forward_attention", partial(_weigh_values, layer))


def fuse(model: nn.Module, patches: Patches) -> None:
    """Patch the attention layers to use torch's `scaled_dot_product_attention`."""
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
    """Return whether any argument is other than None or False, such as a cache or a streaming mask.

    Pass it only a call's optional arguments. Calls that set one are left to FunASR's own code.
    """
    return any(option is not None and option is not False for option in (*args, *kwargs.values()))


def cached_for_mask(make: Callable[..., Any], mask: Tensor, *arguments: Any) -> Any:
    """Return `make(mask, *arguments)`, cached for as long as the mask exists unchanged.

    `make` must not return a view of the mask.
    """
    if torch.compiler.is_compiling() or mask.is_inference():
        return make(mask, *arguments)
    made = _cache_by_mask.setdefault(mask, {})
    key = (make, torch_internals.version_of(mask), *arguments)
    if key not in made:
        made[key] = make(mask, *arguments)
    return made[key]


# Every mask is (batch, query or 1, key), and is zero where a key is hidden.


def _is_hidden(mask: Tensor) -> Tensor:
    """Return a boolean mask that is True at masked keys, with a dimension added for the heads."""
    return mask[:, None] == 0


def _weigh_values(
    layer: Any, stock: Callable[..., Any], value: Tensor, scores: Tensor, mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """Mask and softmax the scores, weight the values, and project the result, like FunASR's `forward_attention`."""
    if mask is None or has_options(args, kwargs):
        return stock(value, scores, mask, *args, **kwargs)
    is_hidden = cached_for_mask(_is_hidden, mask)
    weights = scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1).masked_fill(is_hidden, 0.0)
    return _project(layer, layer.dropout(weights) @ value)


def _project(layer: Any, context: Tensor) -> Tensor:
    """Merge the attention heads, and apply the layer's output projection."""
    return layer.linear_out(_merge_heads(context))


def _merge_heads(heads: Tensor) -> Tensor:
    """Reshape (batch, head, time, channel) to (batch, time, head * channel)."""
    return heads.transpose(1, 2).flatten(2)


# The fused forms. Queries, keys and values are (batch, head, time, channel).


def _self_attention(layer: Any, stock: Callable[..., Any], x: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute SANM self-attention with the fused kernel, and add its FSMN memory.

    A call that sets an optional argument goes to `stock`, FunASR's own forward.
    """
    if has_options(args, kwargs):
        return stock(x, mask, *args, **kwargs)
    batch, time, _ = x.shape
    query, key, value = layer.linear_q_k_v(x).view(batch, time, 3, layer.h, layer.d_k).permute(2, 0, 3, 1, 4).unbind()
    memory = layer.forward_fsmn(_merge_heads(value), mask)
    return _attend(layer, query, key, value, mask) + memory


def _cross_attention(
    layer: Any, stock: Callable[..., Any], x: Tensor, memory: Tensor, memory_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """Compute the decoder's attention over `memory` with the fused kernel.

    A call that sets an optional argument goes to `stock`, FunASR's own forward.
    """
    if has_options(args, kwargs):
        return stock(x, memory, memory_mask, *args, **kwargs)
    query, key, value = layer.forward_qkv(x, memory)
    return _attend(layer, query, key, value, memory_mask)


def _plain_attention(layer: Any, stock: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
    """Compute standard multi-head attention with the fused kernel."""
    query, key, value = layer.forward_qkv(query, key, value)
    return _attend(layer, query, key, value, mask)


def _relative_attention(
    layer: Any, stock: Any, query: Tensor, key: Tensor, value: Tensor, pos_emb: Tensor, mask: Any
) -> Tensor:
    """Compute attention with relative positions with the fused kernel. The position scores are passed as a bias."""
    query, key, value = layer.forward_qkv(query, key, value)
    distances = layer.linear_pos(pos_emb).unflatten(2, (layer.h, layer.d_k)).permute(0, 2, 3, 1)
    by_distance = (query + layer.pos_bias_v[:, None]) * layer.d_k**-0.5 @ distances
    by_content = (query + layer.pos_bias_u[:, None]).to(key.dtype)
    return _attend(layer, by_content, key, value, mask, layer.rel_shift(by_distance))


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Tensor | None = None) -> Tensor:
    """Compute masked scaled dot-product attention with an optional bias, and apply the output projection."""
    if mask is not None:
        mask_bias = cached_for_mask(_as_bias, mask, query.dtype)
        bias = mask_bias if bias is None else bias + mask_bias
    rate = layer.dropout.p if layer.dropout.training else 0.0
    if rate and query.is_cpu and bias is not None and not torch.compiler.is_compiling() and _is_softmax_safe(mask):
        # The CPU's fused kernel has no dropout, and torch's fallback is slower than this.
        scores = torch.add(bias, query @ key.mT, alpha=layer.d_k**-0.5)
        return _project(layer, layer.dropout(scores.softmax(dim=-1)) @ value)
    return _project(layer, functional.scaled_dot_product_attention(query, key, value, bias, rate))


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a mask to an additive attention bias: -inf at masked keys, and 0 elsewhere."""
    batch, queries, keys = mask.shape
    if torch.compiler.is_compiling():  # the compiler chooses the memory layout itself
        return torch.where(_is_hidden(mask), -torch.inf, 0.0).to(dtype)
    padded = torch.zeros(batch, 1, queries, keys + -keys % _ALIGNMENT, dtype=dtype, device=mask.device)
    return padded[..., :keys].masked_fill_(_is_hidden(mask), -torch.inf)


def _is_softmax_safe(mask: Tensor | None) -> bool:
    """Return whether every query has an unmasked key, using the cache. Otherwise a plain softmax would give NaN."""
    return mask is None or cached_for_mask(_every_query_has_a_key, mask)


def _every_query_has_a_key(mask: Tensor) -> bool:
    """Return whether every query has at least one unmasked key."""
    return bool(mask.any(dim=-1).all())
