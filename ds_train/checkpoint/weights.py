"""Files of weights: safe loading, and averaging."""

import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ds_train.errors import UserError, one_line

Weights = dict[str, torch.Tensor]


def load_file(path: Path) -> Any:
    """Loads tensors and plain values only, never code. Tensors are mapped, so they cost memory only when read."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except FileNotFoundError:
        raise UserError(f"file not found: {path}") from None
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a Python object ({name[1]}), which is not safe to load" if name else "it is damaged"
        raise UserError(f"cannot load {path}: {cause}") from error
    except Exception as error:  # torch reports a damaged file in many ways
        raise UserError(f"cannot load {path}: it is damaged, or not a PyTorch file ({one_line(error)})") from error


def weights_in(contents: Any, path: Path) -> Weights:
    """The weights in a file's contents, under any of the usual keys."""
    for key in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(contents, Mapping) and isinstance(contents.get(key), Mapping):
            contents = contents[key]
    if not isinstance(contents, Mapping) or not any(isinstance(value, torch.Tensor) for value in contents.values()):
        raise UserError(f"{path} holds no weights")
    return dict(contents)


def load_weights(path: Path) -> Weights:
    return weights_in(load_file(path), path)


def without_wrapper_prefix(weights: Weights) -> Weights:
    """DistributedDataParallel puts `module.` before every name."""
    if all(name.startswith("module.") for name in weights):
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


def average(paths: Sequence[Path]) -> Weights:
    """The mean of the files, summed in float64 a few tensors at a time. Counters are the first file's."""
    first = load_weights(paths[0])
    owners = tie_owners(first)
    own = {name: first[name] for name, owner in owners.items() if name == owner}
    averaged = {name: torch.empty_like(x) if x.is_floating_point() else x.clone() for name, x in own.items()}
    chunks = _chunks([name for name, tensor in own.items() if tensor.is_floating_point()], own)
    scratch = torch.empty(max(sum(own[name].numel() for name in chunk) for chunk in chunks), dtype=torch.float64)
    for chunk in chunks:
        sizes = [own[name].numel() for name in chunk]
        sums = dict(zip(chunk, scratch[: sum(sizes)].zero_().split(sizes), strict=True))
        for path in paths:
            # Opening the file anew for each chunk lets go of the pages that the last chunk read.
            weights = load_weights(path)
            if _shapes(weights) != _shapes(first):
                raise UserError(f"{path} and {paths[0]} hold different tensors, and cannot be averaged")
            for name, total in sums.items():
                total.add_(weights[name].flatten())
        for name, total in sums.items():
            averaged[name].copy_(total.div_(len(paths)).view(own[name].shape))
    return {name: averaged[owners[name]] if name in owners else value for name, value in first.items()}


def _shapes(weights: Weights) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def tie_owners(weights: Weights) -> dict[str, str]:
    """For each tensor, the first name that it is tied to."""
    seen: dict[object, str] = {}
    return {
        name: seen.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), name)
        for name, value in weights.items()
        if isinstance(value, torch.Tensor)
    }


def _chunks(names: list[str], weights: Weights, parts: int = 16) -> list[list[str]]:
    limit = max(2**20, sum(weights[name].numel() for name in names) // parts)
    chunks: list[list[str]] = [[]]
    size = 0
    for name in names:
        if size >= limit:
            chunks.append([])
            size = 0
        chunks[-1].append(name)
        size += weights[name].numel()
    return chunks
