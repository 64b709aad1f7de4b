"""Passes: the one mechanism by which a model is changed for training, and changed back afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from ds_train.utils.patching import Patches


@dataclass(frozen=True)
class Pass:
    """A change to how some layers compute. Their classes, parameters and names stay, and so do the checkpoints.

    `apply` makes every change through the `Patches` that it is given, which is how the change is undone.
    """

    name: str  # for the log
    apply: Callable[[nn.Module, Patches], None]
    cpu_only: bool = False

    def only_within(self, is_chosen: Callable[[nn.Module], bool]) -> "Pass":
        """Return this pass, limited to the outermost modules for which `is_chosen` is true."""

        def apply(module: nn.Module, patches: Patches) -> None:
            if is_chosen(module):
                self.apply(module, patches)
                return
            for child in module.children():
                apply(child, patches)

        return Pass(self.name, apply, self.cpu_only)


@contextmanager
def applied(model: nn.Module, passes: Iterable[Pass], device: torch.device) -> Iterator[list[str]]:
    """Apply the passes to the model in order, and undo them when the block ends.

    Yield a list of the names of those that replaced an attribute.
    """
    names = []
    with Patches() as patches:
        for model_pass in passes:
            if model_pass.cpu_only and device.type != "cpu":
                continue
            count_before = patches.count
            model_pass.apply(model, patches)
            if patches.count > count_before:
                names.append(model_pass.name)
        yield names


def _use_dense_gradients(model: nn.Module, patches: Patches) -> None:
    """Make sparse embeddings give dense gradients, which DeepSpeed's averaging, ZeRO and clipping all need."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            patches.replace(layer, "sparse", False)


def _keep_attention_from_cudnn(model: nn.Module, patches: Patches) -> None:
    """Turn off cuDNN attention. It plans again for each new shape, and most speech batches have a new shape."""
    patches.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)


FOR_EVERY_MODEL = (
    Pass("dense gradients for embeddings", _use_dense_gradients),
    Pass("attention without cuDNN", _keep_attention_from_cudnn),
)
