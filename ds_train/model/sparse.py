"""DeepSpeed's reduction, ZeRO and the gradient's norm all need dense gradients."""

from torch import nn

from ds_train.model.passes import Pass
from ds_train.patching import Patches


def _use_dense_gradients(model: nn.Module, patches: Patches) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            patches.replace(layer, "sparse", False)


DENSE_GRADIENTS = Pass("dense gradients for embeddings", _use_dense_gradients)
