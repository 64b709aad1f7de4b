"""Loads weight files safely, checks their contents, and finds their tied tensors."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ds_train.utils.errors import UserError, one_line
from ds_train.utils.text import refuse_stream

Weights = dict[str, torch.Tensor]

# A weight file that was saved without some frozen tensors lists their names under this key.
LEFT_OUT_KEY = "left_out"


@dataclass(frozen=True)
class LibraryWeights:
    """How to write and check a copy of the weights in the model library's format, such as model.safetensors.

    Each save writes this copy into the output folder.
    """

    name: str
    write: Callable[[Weights, Path], None]
    is_whole: Callable[[Path], bool]


def load_file(path: Path) -> Any:
    """Load a PyTorch file onto the CPU, allowing only tensors and plain values, never code.

    Tensors are memory-mapped, so they take memory only when read. Raise a UserError if the file cannot be loaded.
    """
    refuse_stream(path)
    try:
        can_map = zipfile.is_zipfile(path)  # torch's older format cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except FileNotFoundError:
        raise UserError(f"file not found: {path}") from None
    except pickle.UnpicklingError as error:
        refused_object = re.search(r"GLOBAL (\S+)", str(error))
        if refused_object:
            cause = f"it holds a Python object ({refused_object[1]}), which is not safe to load"
        else:
            cause = "it is damaged"
        raise UserError(f"cannot load {path}: {cause}") from error
    except Exception as error:  # torch reports a damaged file in many ways
        raise UserError(f"cannot load {path}: it is damaged, or not a PyTorch file ({one_line(error)})") from error


def weights_in(contents: Any, path: Path) -> Weights:
    """Return the state dict in a loaded file, at its top level or under a usual key such as "state_dict".

    Raise a UserError that names `path` if there is none.
    """
    for key in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(contents, Mapping) and isinstance(contents.get(key), Mapping):
            contents = contents[key]
    if not isinstance(contents, Mapping) or not any(isinstance(value, torch.Tensor) for value in contents.values()):
        raise UserError(f"{path} holds no weights")
    return dict(contents)


def load_weights(path: Path) -> Weights:
    """Load a weight file safely, and return its state dict."""
    return weights_in(load_file(path), path)


def without_wrapper_prefix(weights: Weights) -> Weights:
    """Return the state dict without DistributedDataParallel's `module.` prefix, if every name has it."""
    if all(name.startswith("module.") for name in weights):
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


def require_equal(loaded: Weights, saved: Weights) -> None:
    """Raise a UserError if a tensor in `loaded` is missing from `saved`, or differs from the saved one.

    Saved tensors are cast to the loaded dtype first. Names that only `saved` has are not checked.
    """
    for name, tensor in loaded.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if name not in saved or not torch.equal(tensor, saved[name].to(tensor.dtype)):
            raise UserError(f"the export does not load as it was saved: {name} differs. Nothing was written.")


def require_matching_shapes(model: torch.nn.Module, weights: Weights) -> None:
    """Raise a UserError unless `weights` has every parameter of the model, with the same shape.

    A weight file that the user has named may belong to another model.
    """
    parameters = dict(model.named_parameters())
    missing = [name for name in parameters if name not in weights]
    if missing:
        raise UserError(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}")
    for name, parameter in parameters.items():
        if weights[name].shape != parameter.shape:
            raise UserError(
                f"the weights are of another model: {name} has shape {list(weights[name].shape)} in the weight file, "
                f"but the model expects {list(parameter.shape)}"
            )


def has_lora(weights: Weights) -> bool:
    """Return whether the weights include LoRA adapters."""
    return any(".lora_A" in name for name in weights)


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous CPU copy of a tensor, in fp32 if it is floating point, as weight files hold it."""
    dtype = tensor.dtype
    if tensor.is_floating_point():
        dtype = torch.float32
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def tie_owners(weights: Weights) -> dict[str, str]:
    """Return a dict from each tensor's name to the first name with the same memory, shape, strides and dtype.

    An untied tensor maps to its own name.
    """
    owners = {}
    owner_by_view: dict[object, str] = {}
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            continue
        # In a state dict, tied weights are separate objects that view the same memory in the same way.
        view = (value.data_ptr(), value.shape, value.stride(), value.dtype)
        if view not in owner_by_view:
            owner_by_view[view] = name
        owners[name] = owner_by_view[view]
    return owners
