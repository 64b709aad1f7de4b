"""A function is replaced only if it is FunASR's own, with the source that its replacement was tested against.

FunASR's modules in which helpers are replaced: those that take a mask or an accuracy that is on the device.
"""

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
    if not inspect.isfunction(function):
        return False
    expected = TESTED_SOURCES.get(f"{function.__module__}:{function.__qualname__}")
    return expected is not None and digest(function.__code__) == expected


@cache
def digest(code: CodeType) -> str:
    """Of the code that runs: a decorator may have given a function another's name."""
    try:
        source = inspect.getsource(code)
    except OSError:  # installed without its source
        return ""
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def is_stock(layer: object, kind: type, *methods: str) -> bool:
    """Whether these methods are the tested ones of `kind`, which neither a subclass nor a pass has replaced."""
    if not isinstance(layer, kind):
        return False
    for name in methods:
        function = getattr(type(layer), name, None)
        if name in vars(layer) or function is not getattr(kind, name, None) or not is_tested(function):
            return False
    return True


def stock_layers(model: nn.Module, kinds: Iterable[type], *methods: str) -> Iterator[Any]:
    for kind in kinds:
        yield from (layer for layer in model.modules() if is_stock(layer, kind, *methods))


def wrap_helper(patches: Patches, modules: Iterable[str], name: str, wrapper: Callable[..., Any]) -> None:
    """In each of these modules that has imported the tested function of this name."""
    for module in map(sys.modules.get, modules):
        if is_tested(getattr(module, name, None)):
            patches.wrap(module, name, wrapper)
