"""The blocks of SANM encoders and decoders, computed with fewer operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from funasr.models.sanm import attention, encoder
from funasr.models.sense_voice import model as sense_voice
from torch import Tensor, nn
from torch.nn import functional

from ds_train.backends.funasr.replacements.attention import SELF_ATTENTIONS, has_options
from ds_train.backends.funasr.replacements.guard import stock_layers
from ds_train.model.fast_layers import channels_last_conv1d
from ds_train.utils.patching import Patches

_ENCODER_BLOCKS = (encoder.EncoderLayerSANM, sense_voice.EncoderLayerSANM)


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch the SANM encoder blocks and FSMN memory layers with the versions here."""
    for block in stock_layers(model, _ENCODER_BLOCKS, "forward"):
        if block.normalize_before and not block.concat_after and not block.stochastic_depth_rate:
            patches.wrap(block, "forward", partial(_encoder_block, block))
    for layer in stock_layers(model, SELF_ATTENTIONS, "forward_fsmn"):
        if _let_convolution_pad(layer, patches):
            patches.wrap(layer, "forward_fsmn", partial(_encoder_memory, layer))
    for layer in stock_layers(model, [attention.MultiHeadedAttentionSANMDecoder], "forward"):
        if _let_convolution_pad(layer, patches):
            patches.wrap(layer, "forward", partial(_decoder_memory, layer))


def _encoder_block(block: Any, stock: Callable[..., Any], x: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a pre-norm SANM encoder block that has no stochastic depth.

    This saves FunASR's multiplication of each branch by 1.
    """
    if has_options(args, kwargs):
        return stock(x, mask, *args, **kwargs)
    attended = block.dropout(block.self_attn(block.norm1(x), mask))
    x = x + attended if block.in_size == block.size else attended
    x = x + block.dropout(block.feed_forward(block.norm2(x)))
    return x, mask, None, None, None


def _let_convolution_pad(layer: Any, patches: Patches) -> bool:
    """Patch the layer's FSMN convolution to take a padding argument, and return whether that was possible.

    The convolution is still called as a module, because ZeRO stage 3 gathers the weight around that call.
    """
    convolution = layer.fsmn_block
    left, right = layer.pad_fn.padding
    if left != right or type(convolution) is not nn.Conv1d or "forward" in vars(convolution):
        return False
    patches.replace(convolution, "forward", partial(_convolve, convolution))
    return True


def _convolve(layer: nn.Conv1d, inputs: Tensor, padding: int = 0) -> Tensor:
    """Apply a Conv1d's weights with the given padding, in channels-last layout on the CPU."""
    if inputs.is_cpu:
        # Dropout draws in the order of memory, so only FunASR's layout gives FunASR's masks.
        return channels_last_conv1d(layer, inputs, (padding,)).contiguous()
    return functional.conv1d(inputs, layer.weight, layer.bias, padding=padding, groups=layer.groups)


def _encoder_memory(layer: Any, stock: Callable[..., Any], inputs: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Return an encoder layer's FSMN memory.

    Without a mask, or with an optional argument set (such as a streaming mask), call FunASR's function instead.
    """
    if mask is None or has_options(args, kwargs):
        return stock(inputs, mask, *args, **kwargs)
    return _memory(layer, inputs, mask)


def _decoder_memory(layer: Any, stock: Callable[..., Any], inputs: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a decoder layer's FSMN memory, and None for its cache.

    Outside training, without a mask, or with an optional argument set (such as a cache), call FunASR's forward instead.
    """
    if mask is None or has_options(args, kwargs) or not layer.training:  # in evaluation it also returns a cache
        return stock(inputs, mask, *args, **kwargs)
    return _memory(layer, inputs, mask), None


def _memory(layer: Any, inputs: Tensor, mask: Tensor) -> Tensor:
    """Compute the FSMN memory: each frame plus a convolution over its neighbours, with dropout and masking."""
    is_frame = mask.reshape(len(inputs), -1, 1)
    frames = (inputs * is_frame).mT
    memory = layer.fsmn_block(frames, layer.pad_fn.padding[0]) + frames
    return layer.dropout(memory.mT) * is_frame
