"""Keeps Whisper's encoder from running twice on one window.

The loss, language detection, the test for speech and decoding each call the encoder. `generate` accepts the encoder's
output only for a single window, so the output is cached here, and `generate` is called as any user calls it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from ds_train.utils.patching import Patches


class _LastCall:
    """The input and the output of the encoder's latest call."""

    def __init__(self) -> None:
        self._features: torch.Tensor | None = None
        self._hidden: Any = None

    def forward(self, forward: Callable[..., Any], /, input_features: torch.Tensor, **options: Any) -> BaseModelOutput:
        """Return the encoder's output, and compute it only if the features differ from the last ones."""
        if self._features is None or not torch.equal(self._features, input_features):
            self._features, self._hidden = input_features, forward(input_features, **options)[0]
        return BaseModelOutput(last_hidden_state=self._hidden)  # a new object, because beam search changes it


@contextmanager
def encoding_once(model: Any) -> Iterator[None]:
    """Make the model's encoder reuse its last output in the block, whenever it gets the same features again."""
    with Patches() as patches:
        patches.wrap(model.get_encoder(), "forward", _LastCall().forward)
        yield
