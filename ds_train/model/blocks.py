"""Finds a model's blocks: the members of a ModuleList or a Sequential that have layers of their own."""

from collections.abc import Callable, Iterator

from torch import nn


def outermost_blocks(
    module: nn.Module, is_taken_whole: Callable[[nn.Module], bool] = lambda module: False
) -> Iterator[nn.Module]:
    """Yield the members of the model's ModuleLists and Sequentials that have layers, but not those nested in them.

    A module for which `is_taken_whole` is true counts as one block, wherever it is.
    """
    if is_taken_whole(module):
        yield module
        return
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_stack and _is_block(child):
            yield child
        else:
            yield from outermost_blocks(child, is_taken_whole)


def _is_block(module: nn.Module) -> bool:
    """Return whether a module can be called, and has layers with parameters."""
    if isinstance(module, nn.ModuleList):
        return False  # it has no forward
    return any(list(layer.parameters()) for layer in module.children())
