"""Reads and writes Whisper's weights in the format of transformers, and adds and merges LoRA."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from transformers import WhisperForConditionalGeneration

from ds_train.backends.huggingface.model_folder import WEIGHTS
from ds_train.backends.huggingface.recipes import LoraSettings, WhisperSettings
from ds_train.checkpoint.weights import LibraryWeights, Weights, plain_copy
from ds_train.utils.errors import UserError, one_line

_OUTPUT_LAYER = "proj_out.weight"
_EMBEDDING = "model.decoder.embed_tokens.weight"
# peft moves a layer's own tensors under the first name, and adds the other two.
_BASE_LAYER = ".base_layer"
_LORA_A = ".lora_A.default.weight"
_LORA_B = ".lora_B.default.weight"


def read_pretrained(folder: Path) -> Weights:
    """Load a model folder with `from_pretrained`, and return its weights in fp32."""
    try:
        loaded: Any = WhisperForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # a file that is missing or damaged can fail in any way
        raise UserError(f"transformers cannot load {folder}: {one_line(error)}") from error
    model, findings = loaded
    if findings["missing_keys"]:
        missing = sorted(findings["missing_keys"])
        raise UserError(f"the weights in {folder} lack {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.state_dict()


def with_output_layer(weights: Weights) -> Weights:
    """Return the weights with the output layer added, if it is missing.

    transformers ties that layer to the token embedding, and saves only the embedding.
    """
    if _EMBEDDING not in weights:
        return weights
    return {_OUTPUT_LAYER: weights[_EMBEDDING]} | weights


def write_pretrained(weights: Weights, path: Path, lora: LoraSettings | None) -> None:
    """Write the weights, with any LoRA merged, as a safetensors file that transformers can load."""
    plain = merged(weights, lora)
    if _is_tied(plain):
        del plain[_OUTPUT_LAYER]  # transformers ties it again
    path.write_bytes(b"")  # safetensors would make a file that only its owner can read
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(plain, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # such as a full disk
        raise OSError(f"{path.name}: {error}") from error
    path.chmod(mode)


def as_library_weights(lora: LoraSettings | None) -> LibraryWeights:
    """Return the file name model.safetensors, with the functions that write that file and check it.

    An output folder holds the file so that transformers can load the folder.
    """
    return LibraryWeights(WEIGHTS, partial(write_pretrained, lora=lora), _is_intact)


def _is_intact(path: Path) -> bool:
    """Return whether a safetensors file exists and has the right size.

    The format has no checksums, so other damage is not detected.
    """
    try:
        with safetensors.safe_open(path, "pt"):
            return True
    except (OSError, safetensors.SafetensorError):
        return False


def add_lora(model: nn.Module, settings: WhisperSettings) -> None:
    """Add peft's LoRA layers to the model in place, and freeze its other parameters."""
    assert settings.lora is not None
    if importlib.util.find_spec("peft") is None:
        raise UserError("LoRA for Whisper needs the extra `whisper`: pip install peft")
    import peft  # imported late, because the import takes seconds

    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and name != "proj_out"]
    for target in settings.lora.target_modules:
        if not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"lora_conf.target_modules has {target}, which is not a linear layer of a block. Use: {known}"
            )
    options = settings.lora.model_dump()
    peft.inject_adapter_in_model(peft.LoraConfig(**options, bias=settings.lora_bias), model)


def merged(weights: Weights, lora: LoraSettings | None) -> Weights:
    """Return the weights of a plain Whisper, with each LoRA pair added into the weight that it adapts.

    peft merges only the layers of a live model, in place. This function works on a state dict, and copies only the
    adapted weights.
    """
    plain = {plain_name(name): tensor for name, tensor in weights.items() if not is_lora(name)}
    for name in weights:
        if lora and name.endswith(_LORA_A):
            layer = name.removesuffix(_LORA_A)
            change = weights[layer + _LORA_B] @ weights[name] * (lora.lora_alpha / lora.r)
            plain[f"{layer}.weight"] = plain_copy(plain[f"{layer}.weight"] + change)
    return plain


def plain_name(name: str) -> str:
    """Return the name that a tensor has in a model without LoRA."""
    return name.replace(_BASE_LAYER, "")


def is_lora(name: str) -> bool:
    """Return whether a tensor's name is that of one of peft's LoRA matrices."""
    return name.endswith((_LORA_A, _LORA_B))


def _is_tied(weights: Weights) -> bool:
    """Return whether the output layer and the token embedding share their memory."""
    return weights[_OUTPUT_LAYER].data_ptr() == weights[_EMBEDDING].data_ptr()
