"""Activation checkpointing: each block keeps only its input, and runs again in backward."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_train.model.blocks import outermost_blocks
from ds_train.model.passes import Pass
from ds_train.model.snapshot import BufferSlot, BufferSnapshot, saved_buffers
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.patching import Patches


def _recompute_blocks(model: nn.Module, patches: Patches) -> None:
    """Turn on activation checkpointing for each of the model's blocks."""
    blocks = list(outermost_blocks(model, is_taken_whole=_has_own_checkpointing))
    if not blocks:
        raise UserError("train_conf.activation_checkpointing found no blocks: it looks in ModuleList and Sequential")
    for block in blocks:
        if _has_own_checkpointing(block):
            _enable_own_checkpointing(block, patches)
        else:
            patches.wrap(block, "forward", partial(_run_checkpointed, saved_buffers(block)))
    log.info(f"activation checkpointing: {len(blocks)} blocks are recomputed in backward")


def _has_own_checkpointing(module: nn.Module) -> bool:
    """Return whether this is a Hugging Face model, which does its own activation checkpointing."""
    return bool(getattr(module, "supports_gradient_checkpointing", False))


def _enable_own_checkpointing(model: Any, patches: Patches) -> None:
    """Turn on a Hugging Face model's own activation checkpointing, until `patches` is closed."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    patches.callback(model.gradient_checkpointing_disable)
    # Enabling may also hook the embeddings to require gradients. That is needless here, and forbids writing into them.
    with suppress(AttributeError):  # transformers 4 raises this if there is no such hook
        model.disable_input_require_grads()


def _run_checkpointed(buffers: list[BufferSlot], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a block's forward under activation checkpointing, without updating its buffers twice."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def contexts_of_first_and_second_run() -> tuple[Any, Any]:
        return nullcontext(), _KeepBuffers(buffers)

    def run(keywords: dict[str, Any], *positional: Any) -> Any:
        return forward(*positional, **keywords)

    # torch keeps the random state of only those devices that it finds among the positional arguments.
    return checkpoint(run, kwargs, *args, use_reentrant=False, context_fn=contexts_of_first_and_second_run)


class _KeepBuffers:
    """A context that restores buffers on exit, so that recomputing does not move BatchNorm's statistics again.

    It is a class because torch may enter it twice.
    """

    def __init__(self, buffers: list[BufferSlot]) -> None:
        self._buffers = buffers

    def __enter__(self) -> None:
        self._snapshot = BufferSnapshot(self._buffers)

    def __exit__(self, *_: object) -> None:
        self._snapshot.restore()


RECOMPUTE = Pass("activation checkpointing", _recompute_blocks)
