"""Activation checkpointing: each block keeps only its input, and runs again in backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_train.engine.buffers import Buffers
from ds_train.engine.forwards import replaced_forward
from ds_train.errors import UserError
from ds_train.log import log


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    blocks = list(_blocks(model))
    if not blocks:
        raise UserError("train_conf.activation_checkpointing found no blocks: it looks in ModuleList and Sequential")
    with ExitStack() as stack:
        for block in blocks:
            if _recomputes_itself(block):
                block.gradient_checkpointing_enable({"use_reentrant": False})
                if hasattr(block, "_require_grads_hook"):  # needless here, and it forbids writing into the embeddings
                    block.disable_input_require_grads()
                stack.callback(block.gradient_checkpointing_disable)
            else:
                stack.enter_context(replaced_forward(block, partial(_run, block.forward, Buffers.find(block))))
        log.info(f"activation checkpointing: {len(blocks)} blocks are recomputed in backward")
        yield


def _recomputes_itself(module: nn.Module) -> bool:
    """A Hugging Face model also has to turn its key-value cache off."""
    return bool(getattr(module, "supports_gradient_checkpointing", False))


def _blocks(module: nn.Module) -> Iterator[Any]:
    """The outermost members of a stack that have layers of their own."""
    if _recomputes_itself(module):
        yield module
        return
    for child in module.children():
        is_block = not isinstance(child, nn.ModuleList) and any(list(layer.parameters()) for layer in child.children())
        yield from [child] if is_block and isinstance(module, nn.ModuleList | nn.Sequential) else _blocks(child)


def _run(forward: Any, buffers: list[tuple[nn.Module, str]], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The second run must not move BatchNorm's statistics again.
    return checkpoint(
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _Unmoved(buffers)), **kwargs
    )


class _Unmoved:
    def __init__(self, buffers: list[tuple[nn.Module, str]]) -> None:
        self._buffers = buffers

    def __enter__(self) -> None:
        self._before = Buffers(self._buffers)

    def __exit__(self, *_: object) -> None:
        self._before.restore()
