"""Parakeet CTC: a FastConformer that spells in subwords."""

from functools import partial

import torch
from torch import nn

from ds_train.backends.huggingface import internals
from ds_train.backends.huggingface.ctc.model import Ctc
from ds_train.config.recipe import Recipe
from ds_train.model.passes import Pass
from ds_train.utils.patching import Patches


class Parakeet(Ctc):
    """Parakeet with a CTC head. Its transducers are other model types."""

    model_types = ("parakeet_ctc",)
    learning_rate = 2e-5
    head = "ctc_head"
    switches = ("train_batch_norm",)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if not self.is_on(recipe, "train_batch_norm"):
            self.passes = [Pass("BatchNorm with its stored statistics", _keep_statistics), *self.passes]

    def frames(self, input_length: int) -> int:
        """Return the number of frames that the head gives for features of this length."""
        return internals.parakeet_frames(self.module, input_length)


def _keep_statistics(model: nn.Module, patches: Patches) -> None:
    """Make BatchNorm use its stored statistics in training too. Those of a few padded clips ruin the model."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            patches.replace(layer, "forward", partial(_normalize, layer))


def _normalize(layer: nn.BatchNorm1d, inputs: torch.Tensor) -> torch.Tensor:
    statistics = (layer.running_mean, layer.running_var)
    return nn.functional.batch_norm(inputs, *statistics, layer.weight, layer.bias, training=False, eps=layer.eps)
