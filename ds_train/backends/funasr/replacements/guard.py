"""Lets a function be replaced only if it is FunASR's own, with the source that its replacement was tested against."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

from ds_train.utils.patching import Patches

TESTED_SOURCES: dict[str, str] = json.loads(Path(__file__).with_name("tested_sources.json").read_text())

# FunASR's modules in which helper functions are replaced. These accept a mask or an accuracy that is on the device.
MODELS = tuple(
    f"funasr.models.{family}.model"
    for family in (
        "bicif_paraformer",
        "contextual_paraformer",
        "fsmn_kws",
        "fun_asr_nano",
        "paraformer",
        "paraformer_streaming",
        "seaco_paraformer",
        "sense_voice",
        "transformer",
    )
)
ENCODERS = tuple(
    f"funasr.models.{family}.encoder"
    for family in ("branchformer", "conformer", "e_branchformer", "sanm", "transformer")
)
DECODERS = ("funasr.models.paraformer.decoder", "funasr.models.transformer.decoder", "funasr.models.scama.utils")
NORMALIZERS = ("funasr.models.normalize.global_mvn", "funasr.models.normalize.utterance_mvn")


def is_tested(function: Any) -> bool:
    """Return whether a function's source has the hash that tested_sources.json lists for it."""
    if not inspect.isfunction(function):
        return False
    expected = TESTED_SOURCES.get(f"{function.__module__}:{function.__qualname__}")
    return expected is not None and digest(function.__code__) == expected


@cache
def digest(code: CodeType) -> str:
    """Return a hash of a code object's source, or "" if the source is not available.

    It takes the code and not the function, because a decorator may have given a function another's name.
    """
    try:
        source = inspect.getsource(code)
    except OSError:  # installed without its source
        return ""
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def is_stock(layer: object, kind: type, *methods: str) -> bool:
    """Return whether the layer is a `kind` whose named methods are FunASR's tested ones, not overridden or patched."""
    if not isinstance(layer, kind):
        return False
    for name in methods:
        function = getattr(type(layer), name, None)
        if name in vars(layer) or function is not getattr(kind, name, None) or not is_tested(function):
            return False
    return True


def stock_layers(model: nn.Module, kinds: Iterable[type], *methods: str) -> Iterator[Any]:
    """Yield the model's layers of these classes whose named methods are FunASR's tested ones."""
    for kind in kinds:
        yield from (layer for layer in model.modules() if is_stock(layer, kind, *methods))


def wrap_helper(patches: Patches, modules: Iterable[str], name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap the function `name` in each of these modules, if the module is loaded and has the tested version."""
    for module in map(sys.modules.get, modules):
        if is_tested(getattr(module, name, None)):
            patches.wrap(module, name, wrapper)
