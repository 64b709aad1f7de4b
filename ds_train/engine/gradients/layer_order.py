"""Detects ranks that ran different layers, which ZeRO stage 3 would train wrongly without any error."""

import zlib
from functools import partial

from torch import nn

from ds_train import distributed
from ds_train.utils.errors import UserError
from ds_train.utils.patching import Patches


class LayerOrder:
    """A checksum of the layers that this rank has run. It stays zero unless `watch` is called."""

    def __init__(self) -> None:
        self._checksum = 0

    def watch(self, model: nn.Module, patches: Patches) -> None:
        """Hook every layer that has parameters, so that running it updates the checksum."""
        for name, module in model.named_modules():
            if list(module.parameters(recurse=False)):
                hook = partial(self._note, name.encode())
                patches.enter_context(module.register_forward_pre_hook(hook))

    def take_checksum(self) -> int:
        """Return the checksum of the layers run since the last call, and reset it.

        It has 16 bits, so that sums of its square are exact in float64.
        """
        checksum = self._checksum % 2**16
        self._checksum = 0
        return checksum

    def _note(self, name: bytes, *_: object) -> None:
        """Add a layer's name to the checksum. This is a forward pre-hook."""
        self._checksum = zlib.crc32(name, self._checksum)


def require_same_layer_order(checksum_sum: float, square_sum: float) -> None:
    """Raise a UserError unless all ranks have the same checksum.

    It takes the sum of the checksums and of their squares, which the step's all-reduce can carry: numbers are all equal
    if their variance is zero.
    """
    if round(checksum_sum) ** 2 != round(square_sum) * distributed.world_size():
        raise UserError("the ranks ran different layers of the model, which ZeRO stage 3 cannot train. Use stage 2.")
