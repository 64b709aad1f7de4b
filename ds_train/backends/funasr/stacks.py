"""Finds the SANM encoders and decoders of a model, whose blocks CUDA graphs can replay."""

from collections.abc import Iterator
from typing import Any

from funasr.models.e_paraformer import decoder as e_paraformer
from funasr.models.paraformer import decoder as paraformer
from funasr.models.sanm.encoder import SANMEncoder
from funasr.models.sense_voice.model import SenseVoiceEncoderSmall
from torch import nn

from ds_train.backends.funasr.replacements.guard import is_stock, is_tested
from ds_train.model.graphs.stacks import BlockStack
from ds_train.utils.errors import UserError
from ds_train.utils.torch_internals import AnyConvolution, NormWithStatistics

# FunASR has two copies of the class under one name, and a recipe gets the one that was imported last.
_DECODERS = (paraformer.ParaformerSANMDecoder, e_paraformer.ParaformerSANMDecoder)
_ENCODER_MASKS = (2,)
_DECODER_MASKS = (1, 2)  # of its tokens, and of the encoder's frames
_RESULTS_OF_A_BLOCK = 5
_CALLED_TWICE_BEFORE_BACKWARD = ("seaco_decoder",)
# Each of these makes a stack depend on the host, or needs the result of a block in its middle.
_OPTIONS_THAT_PREVENT_GRAPHS = ("stochastic_depth_rate", "layer_drop_rate", "interctc_layer_idx", "reserve_attn")


def find_stacks(model: nn.Module) -> list[BlockStack]:
    """Return the model's stacks of SANM blocks. Raise a UserError if it has another encoder, or cannot be captured."""
    if getattr(model, "audio_encoder_activation_checkpoint", False):
        raise UserError("train_conf.cuda_graphs does not work with audio_encoder_conf.activation_checkpoint.")
    stacks = []
    for name, module in model.named_modules():
        found = list(_stacks_of(name, module)) if name not in _CALLED_TWICE_BEFORE_BACKWARD else []
        if found:
            _require_capturable(name, module, found)
        stacks += found
    if not any(stack.mask_dims == _ENCODER_MASKS for stack in stacks):
        encoder = getattr(model, "encoder", None) or getattr(model, "audio_encoder", model)
        raise UserError(
            f"train_conf.cuda_graphs cannot capture {type(encoder).__name__}. It works for FunASR's own SANMEncoder "
            "and SenseVoiceEncoderSmall. Turn it off, or try train_conf.compile."
        )
    return stacks


def _stacks_of(name: str, module: Any) -> Iterator[BlockStack]:
    """Yield the stacks of a module if it is one of FunASR's SANM encoders or decoders, with the tested forward."""
    is_sense_voice = is_stock(module, SenseVoiceEncoderSmall, "forward")
    if is_sense_voice or is_stock(module, SANMEncoder, "forward"):
        yield BlockStack(name, [*module.encoders0, *module.encoders], _ENCODER_MASKS, _RESULTS_OF_A_BLOCK)
    if is_sense_voice and len(module.tp_encoders):  # a norm lies between the two
        yield BlockStack(f"{name}.tp_encoders", list(module.tp_encoders), _ENCODER_MASKS, _RESULTS_OF_A_BLOCK)
    if any(is_stock(module, kind, "forward") for kind in _DECODERS):
        blocks = [*module.decoders, *(module.decoders2 or ()), *module.decoders3]
        yield BlockStack(name, blocks, _DECODER_MASKS, _RESULTS_OF_A_BLOCK)


def _require_capturable(name: str, module: nn.Module, stacks: list[BlockStack]) -> None:
    """Raise a UserError if graphs of an encoder's or decoder's stacks would change what it computes."""
    refusal = f"train_conf.cuda_graphs cannot capture the {name}"
    for layer in module.modules():
        for option in _OPTIONS_THAT_PREVENT_GRAPHS:
            if getattr(layer, option, None):
                raise UserError(f"{refusal}, which has {option} set. Turn one of the two off.")
    for block in (block for stack in stacks for block in stack.blocks):
        if not is_tested(type(block).forward):
            raise UserError(f"{refusal}: its {type(block).__name__} is not the tested version of FunASR's.")
        for layer_name, layer in block.named_modules():
            if isinstance(layer, AnyConvolution | NormWithStatistics) and not layer_name.endswith("fsmn_block"):
                raise UserError(f"{refusal}: padding would change the result of its {layer_name}, which has no mask.")
