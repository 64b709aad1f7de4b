"""WavLM, with a CTC head."""

from functools import partial
from typing import Any

import torch

from ds_train.backends.huggingface.kinds.wav2vec2 import Wav2Vec2
from ds_train.config.recipe import Recipe
from ds_train.utils import patching


class WavLm(Wav2Vec2):
    """WavLM. Its stock attention reads its projections' weights without calling them, which would bypass LoRA."""

    model_types = ("wavlm",)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        for layer in self.module.base_model.encoder.layers:
            patching.replace(layer.attention, "torch_multi_head_self_attention", partial(_attend, layer.attention))


def _attend(
    attention: Any, hidden: torch.Tensor, mask: torch.Tensor | None, position_bias: torch.Tensor, *_: object
) -> tuple[torch.Tensor, None]:
    """Return the result of WavLM's attention, computed by calling its projections."""
    query, key, value = (
        projection(hidden).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    bias = position_bias.unflatten(0, (len(hidden), attention.num_heads)).to(query.dtype)
    if mask is not None:
        bias = bias.masked_fill(mask[:, None, None, :] == 0, -torch.inf)
    dropout = attention.dropout if attention.training else 0.0
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout)
    return attention.out_proj(attended.transpose(1, 2).flatten(2)), None
