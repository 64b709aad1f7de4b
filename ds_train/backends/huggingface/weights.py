"""Whisper's weights as transformers reads and writes them, and LoRA, which is merged into those."""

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
    """As a user's `from_pretrained` finds them."""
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
    """A file that transformers saved has it only under the name of the embedding, to which it is tied."""
    if _EMBEDDING not in weights:
        return weights
    return {_OUTPUT_LAYER: weights[_EMBEDDING]} | weights


def write_pretrained(weights: Weights, path: Path, lora: LoraSettings | None) -> None:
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
    """Describe the model.safetensors that an output folder holds, so that transformers can load the folder."""
    return LibraryWeights(WEIGHTS, partial(write_pretrained, lora=lora), is_whole)


def is_whole(path: Path) -> bool:
    """The format has no checksums, so this finds only a file that is missing, or has the wrong size."""
    try:
        with safetensors.safe_open(path, "pt"):
            return True
    except (OSError, safetensors.SafetensorError):
        return False


def add_lora(model: nn.Module, settings: WhisperSettings) -> None:
    """This freezes all else."""
    assert settings.lora is not None
    if importlib.util.find_spec("peft") is None:
        raise UserError("LoRA for Whisper needs the extra `whisper`: pip install peft")
    import peft  # it takes seconds

    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and name != "proj_out"]
    for target in settings.lora.target_modules:
        if not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"lora_conf.target_modules has {target}, which is no linear layer of a block. Use: {known}")
    options = settings.lora.model_dump()
    peft.inject_adapter_in_model(peft.LoraConfig(**options, bias=settings.lora_bias), model)


def merged(weights: Weights, lora: LoraSettings | None) -> Weights:
    """Those of a plain Whisper that gives the same outputs."""
    plain = {plain_name(name): tensor for name, tensor in weights.items() if not is_lora(name)}
    for name in weights:
        if lora and name.endswith(_LORA_A):
            layer = name.removesuffix(_LORA_A)
            change = weights[layer + _LORA_B] @ weights[name] * (lora.lora_alpha / lora.r)
            plain[f"{layer}.weight"] = plain_copy(plain[f"{layer}.weight"] + change)
    return plain


def plain_name(name: str) -> str:
    return name.replace(_BASE_LAYER, "")


def is_lora(name: str) -> bool:
    return name.endswith((_LORA_A, _LORA_B))


def _is_tied(weights: Weights) -> bool:
    return weights[_OUTPUT_LAYER].data_ptr() == weights[_EMBEDDING].data_ptr()
