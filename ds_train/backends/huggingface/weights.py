"""Reads and writes weights in the format of transformers, and adds and merges LoRA."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ds_train.backends.huggingface.model_folder import WEIGHTS
from ds_train.backends.huggingface.recipes import LoraSettings, TransformersSettings
from ds_train.checkpoint.weights import LibraryWeights, Weights, plain_copy, tie_owners
from ds_train.utils.errors import UserError, one_line

# peft moves a layer's own tensors under the first name, and adds the other two.
_BASE_LAYER = ".base_layer"
_LORA_A = ".lora_A.default.weight"
_LORA_B = ".lora_B.default.weight"
_OUTPUT_LAYERS = ("proj_out", "lm_head")


def read_pretrained(auto_class: Any, folder: Path, config: Any, may_lack: tuple[str, ...] = ()) -> Weights:
    """Load a model folder with `auto_class.from_pretrained`, and return its weights in fp32.

    Raise a UserError if a tensor is missing, unless its name ends with one of `may_lack`. Then it is left out.
    """
    try:
        model, findings = auto_class.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # a file that is missing or damaged can fail in any way
        raise UserError(f"transformers cannot load {folder}: {one_line(error)}") from error
    if missing := sorted(name for name in findings["missing_keys"] if not name.endswith(may_lack)):
        raise UserError(f"the weights in {folder} lack {len(missing)} of the model's tensors, such as {missing[0]}")
    return {name: tensor for name, tensor in model.state_dict().items() if name not in findings["missing_keys"]}


def write_pretrained(weights: Weights, path: Path, lora: LoraSettings | None) -> None:
    """Write the weights, with any LoRA merged, as a safetensors file that transformers can load."""
    plain = merged(weights, lora)
    owners = list(tie_owners(plain).items())
    for name, owner in owners:
        if name.startswith(_OUTPUT_LAYERS) and sum(other == owner for _, other in owners) > 1:
            del plain[name]  # transformers ties it to the token embedding again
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


def add_lora(model: nn.Module, settings: TransformersSettings) -> None:
    """Add peft's LoRA layers to the model in place, and freeze its other parameters."""
    assert settings.lora is not None
    if importlib.util.find_spec("peft") is None:
        raise UserError("LoRA needs the extra `whisper`: pip install peft")
    import peft  # imported late, because the import takes seconds

    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "." in name]
    for target in settings.lora.target_modules:
        if not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"lora_conf.target_modules has {target}, which is not a linear layer of a block. Use: {known}"
            )
    options = settings.lora.model_dump()
    peft.inject_adapter_in_model(peft.LoraConfig(**options, bias=settings.lora_bias), model)


def merged(weights: Weights, lora: LoraSettings | None) -> Weights:
    """Return the weights of a plain model, with each LoRA pair added into the weight that it adapts.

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
