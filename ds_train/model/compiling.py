"""`train_conf.compile`: each kind of repeated block is compiled once, for all its blocks and all shapes."""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ds_train import distributed
from ds_train.model.blocks import outermost_blocks
from ds_train.model.passes import Pass
from ds_train.task import tensors_in
from ds_train.utils import torch_internals
from ds_train.utils.errors import one_line
from ds_train.utils.log import log
from ds_train.utils.patching import Patches
from ds_train.utils.user_cache import cache_folder

_VARIANTS_OF_A_KIND = 8  # such as with and without a mask. Any more run uncompiled.
_ALIGNMENT = 16  # in bytes


class CompiledBlocks:
    """Runs a model's repeated blocks through torch.compile.

    Apply its `model_pass` with the other passes. The blocks run uncompiled until `start` is called.
    """

    def __init__(self) -> None:
        self.model_pass = Pass("compiled blocks", self._wrap_blocks)
        self.failure = ""  # why compiling failed on this rank. If it did on any, all must call `give_up`.
        self._kinds: list[list[nn.Module]] = []
        self._left_out: set[int] = set()
        self._not_yet_run: set[int] = set()
        self._compiled: Callable[..., Any] | None = None

    def start(self) -> None:
        """Turn compiling on, except for the kinds of block whose weights are unaligned.

        Call this after the engine has moved the weights to their final place.
        """
        if not self._kinds:
            log.warning(
                "train_conf.compile found nothing to compile: it looks for repeated blocks without stochastic depth, "
                "in ModuleList and Sequential"
            )
        for kind, blocks in enumerate(self._kinds):
            if not all(map(_is_aligned, blocks)):
                self._left_out.add(kind)
                name = type(blocks[0]).__name__
                log.warning(f"{name} is not compiled, since ZeRO has left its weights unaligned. Stage 0 does not.")
        torch_internals.default_compile_cache_to(cache_folder() / "compiled")
        self._compiled = torch.compile(_call, dynamic=True)

    def give_up(self) -> None:
        """Turn compiling off on all ranks after it failed on one. All ranks must call it, between steps."""
        rank, failure = next(each for each in enumerate(distributed.all_gather_object(self.failure)) if each[1])
        log.warning(f"compiling failed on rank {rank}, so the run goes on uncompiled: {failure}")
        self.failure = ""
        self._compiled = None

    def _wrap_blocks(self, model: nn.Module, patches: Patches) -> None:
        """Route repeated blocks' forwards through `_run`, configure torch.compile, and turn off key-value caches."""
        self._kinds = _repeated_blocks(model)
        self._not_yet_run = set(range(len(self._kinds)))
        for kind, blocks in enumerate(self._kinds):
            for block in blocks:
                _make_replaced_forwards_alike(block, patches)
                patches.wrap(block, "forward", partial(self._run, kind, _defaults_to_none(block)))
        patches.enter_context(torch_internals.compiling_for_any_shape(_VARIANTS_OF_A_KIND * len(self._kinds)))
        for layer in model.modules():
            _drop_key_value_cache(layer, patches)

    def _run(self, kind: int, optional: set[int], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one block's forward, compiled if possible, and return its output.

        It runs uncompiled when gradients are off, or the first input has a dimension of size 1. If compiling fails, the
        error is kept in `failure` and the forward runs uncompiled.
        """
        if self._compiled is None or kind in self._left_out:
            return forward(*args, **kwargs)
        if not torch.is_grad_enabled() or _has_a_size_of_one(args, kwargs):
            return forward(*args, **kwargs)
        while len(args) - 1 in optional and args[-1] is None:  # a stack's first block is not given these
            args = args[:-1]
        # After a failure, what has run compiled must stay so for this step: activation checkpointing runs it again.
        stance = torch.compiler.set_stance("eager_on_recompile") if self.failure else nullcontext()
        try:
            with stance:
                if kind in self._not_yet_run and not self.failure:
                    return self._run_first_call(kind, partial(self._compiled, forward, *args, **kwargs))
                return self._compiled(forward, *args, **kwargs)
        except torch_internals.compile_error() as error:
            self.failure = one_line(error)[:300]
        return forward(*args, **kwargs)

    def _run_first_call(self, kind: int, first_call: Callable[[], Any]) -> Any:
        """Make the first compiled call for a kind of block, and log that it is compiling and how long that took."""
        self._not_yet_run.remove(kind)
        blocks = self._kinds[kind]
        count = f"{len(self._kinds) - len(self._not_yet_run)} of {len(self._kinds)}"
        log.info(f"compiling {type(blocks[0]).__name__} for {len(blocks)} blocks ({count}); this can take minutes")
        began = time.perf_counter()
        result = first_call()
        log.info(f"compiled in {time.perf_counter() - began:.0f} s")
        return result


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`. This is the one function that is compiled, so that blocks which are alike share its code."""
    return forward(*args, **kwargs)


def _make_replaced_forwards_alike(block: nn.Module, patches: Patches) -> None:
    """Turn the forwards that passes have replaced into methods, so that blocks share compiled code.

    torch tells methods apart by their code, but partials by their identity.
    """
    for layer in block.modules():
        if layer is not block and isinstance(vars(layer).get("forward"), partial):
            patches.replace(layer, "forward", MethodType(_call, layer.forward))


def _repeated_blocks(model: nn.Module) -> list[list[nn.Module]]:
    """Return the model's blocks in groups of the same class and shapes.

    Blocks that occur only once, or have stochastic depth, are left out.
    """
    kinds = defaultdict(list)
    for block in dict.fromkeys(outermost_blocks(model)):
        if getattr(block, "stochastic_depth_rate", 0):
            continue  # torch would compile it again for each number that it draws
        weights = tuple((name, weight.shape, weight.requires_grad) for name, weight in block.named_parameters())
        kinds[type(block), weights].append(block)
    return [blocks for blocks in kinds.values() if len(blocks) > 1]


def _defaults_to_none(block: nn.Module) -> set[int]:
    """Return the positions of the arguments of a block's forward whose default is None."""
    _, *parameters = inspect.signature(type(block).forward).parameters.values()
    by_position = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    return {position for position, parameter in enumerate(by_position) if parameter.default is None}


def _has_a_size_of_one(*inputs: Any) -> bool:
    """Return whether the first input tensor has a dimension of size 1, for which torch would compile again."""
    return any(1 in first.shape for first in tensors_in(inputs)[:1])


def _is_aligned(block: nn.Module) -> bool:
    """Return whether a block's weights start at aligned addresses.

    A GPU kernel that was compiled for aligned weights would fault on others.
    """
    return all(weight.is_cpu or weight.data_ptr() % _ALIGNMENT == 0 for weight in block.parameters())


def _drop_key_value_cache(layer: nn.Module, patches: Patches) -> None:
    """Turn off a Hugging Face layer's key-value cache.

    Each block indexes it by its own number, and so would be compiled separately.
    """
    config = getattr(layer, "config", None)
    if getattr(config, "use_cache", False) is True:
        patches.replace(config, "use_cache", False)
