"""Fixes FunASR's CIF (continuous integrate-and-fire), which fails if a batch's last utterance fires no token."""

from collections.abc import Callable
from functools import cache

import torch
from torch.nn.functional import pad

from ds_train.backends.funasr import internals

Fired = tuple[torch.Tensor, torch.Tensor]  # each token's embedding, and each frame's integral


@cache
def allow_utterances_that_never_fire() -> None:
    """Patch FunASR's CIF so that it accepts utterances that fire no token.

    The patch lasts for the whole process, because decoding needs it too: silence fires no token.
    """
    internals.wrap_cif(_retry_with_firing_row)


def _retry_with_firing_row(
    cif: Callable[..., Fired], hidden: torch.Tensor, alphas: torch.Tensor, threshold: float
) -> Fired:
    """Run FunASR's CIF. On an IndexError, retry with a dummy utterance that fires a token, and drop its result.

    The error also occurs in training: the CIF weights of a one-token target sum to 1, and rounding may leave them just
    below it.
    """
    try:
        return cif(hidden, alphas, threshold)
    except IndexError:
        # The row is added only after a failure, so that other batches keep FunASR's speed and rounding.
        hidden = pad(hidden, (0, 0, 0, 0, 0, 1))
        alphas = pad(alphas, (0, 0, 0, 1))
        alphas[-1, 0] = 1
        embeddings, integrals = cif(hidden, alphas, threshold)
        return embeddings[:-1], integrals[:-1]
