"""Mends FunASR's integrate-and-fire, which fails when the last utterance of a batch fires no token."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn.functional import pad

from ds_train.backends.funasr import internals

Fired = tuple[torch.Tensor, torch.Tensor]  # each token's embedding, and each frame's integral


@cache
def allow_utterances_that_never_fire() -> None:
    """For the life of the process, since decoding needs it too: there, silence fires nothing."""
    internals.wrap_cif(_with_a_last_row_that_fires)


def _with_a_last_row_that_fires(
    cif: Callable[..., Fired], hidden: torch.Tensor, alphas: torch.Tensor, threshold: float
) -> Fired:
    """In training, the weights of a target of one token sum to 1, and rounding may leave them just short of it."""
    try:
        return cif(hidden, alphas, threshold)
    except IndexError:
        # Only now, so that every other batch costs and rounds as it does in FunASR.
        hidden = pad(hidden, (0, 0, 0, 0, 0, 1))
        alphas = pad(alphas, (0, 0, 0, 1))
        alphas[-1, 0] = 1
        embeddings, integrals = cif(hidden, alphas, threshold)
        return embeddings[:-1], integrals[:-1]
