"""Converts trained embeddings and output layers to another token list."""

import re
from functools import cached_property
from pathlib import Path

import torch

from ds_train.backends.funasr.tokenizer.files import BYTE_ORDER_MARK, TokenList
from ds_train.utils.log import log

_OUTPUT_ROW_SPREAD = 0.01  # a fraction of the old rows' standard deviation
_LAYER_OF_TOKENS = re.compile(r"embed|output_layer|ctc_lo|out_linear")  # in the names that FunASR's models use


class TokenChange:
    """The change from the token list of `init_param` to the model's. A list that is not known is empty."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        self._old = [str(token) for token in old]
        # FunASR leaves a byte-order mark on the first token.
        self._new = [str(token).removeprefix(BYTE_ORDER_MARK) for token in new]

    @cached_property
    def has_moved_tokens(self) -> bool:
        """Whether the two lists have the same size, and some token has a different id in each."""
        old_row_of = {token: row for row, token in enumerate(self._old)}
        is_moved = (old_row_of.get(token, row) != row for row, token in enumerate(self._new))
        return len(self._old) == len(self._new) and self._old != self._new and any(is_moved)

    def needs_reordering(self, name: str, saved: torch.Tensor) -> bool:
        """Return whether a saved tensor has one row per token, and needs its rows in another order.

        The name is checked too, because the shape alone may match the list by chance.
        """
        has_a_row_each = getattr(saved, "shape", ())[:1] == (len(self._new),)
        return self.has_moved_tokens and has_a_row_each and bool(_LAYER_OF_TOKENS.search(name))

    def can_convert(self, saved: torch.Tensor, wanted: torch.Tensor) -> bool:
        """Return whether `saved` has a row per old token and `wanted` a row per new token, with rows of one shape."""
        row_shape = saved.shape[1:]
        # A blank last line is a token to FunASR, but an editor may have added it since the weights were trained.
        old_sizes = range(len(_without_blank_end(self._old)), len(self._old) + 1)
        fits_old = any(saved.shape == (size, *row_shape) for size in old_sizes)
        return fits_old and wanted.shape == (len(self._new), *row_shape)

    def convert(self, saved: torch.Tensor, seed: int, *, is_embedding: bool) -> torch.Tensor:
        """Return an embedding or an output layer's tensor with one row for each token of the new list.

        Old tokens keep their values. A new embedding row is drawn from the distribution of the old rows. A new output
        row starts near their mean, so that it cannot outscore the token that the model would have chosen.
        """
        saved = saved.float()
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(len(self._new), *saved.shape[1:], generator=generator) * saved.std(dim=0)
        if not is_embedding:
            noise *= _OUTPUT_ROW_SPREAD
        rows = saved.mean(dim=0) + noise

        old_row_of = {token: row for row, token in enumerate(self._old[: len(saved)])}
        kept_rows = [row for row, token in enumerate(self._new) if token in old_row_of]
        their_old_rows = [old_row_of[self._new[row]] for row in kept_rows]
        rows[kept_rows] = saved[their_old_rows]
        return rows

    def report(self, converted_tensors: int) -> None:
        """Log how many tokens were kept and added, or warn if tokens were replaced without converting any tensor."""
        if converted_tensors:
            kept = len(set(self._old) & set(self._new))
            added = len(self._new) - kept
            log.info(f"new token list: {converted_tensors} tensors keep the rows of {kept} tokens, and {added} are new")
        elif len(self._old) == len(self._new) and self._old != self._new and not self.has_moved_tokens:
            changed = sum(old != new for old, new in zip(self._old, self._new, strict=True))
            log.warning(
                f"{changed} tokens differ from those of init_param, and start from the rows of those they replace"
            )


def read_old_tokens(init_param: Path, init_token_list: Path | None) -> list[str]:
    """Return the token list of `init_param`: from `init_token_list`, or from a file beside the weights, or []."""
    if init_token_list:
        return TokenList.read(init_token_list).tokens
    for name in ("tokens.txt", "tokens.json"):
        if (init_param.parent / name).is_file():
            return TokenList.read(init_param.parent / name).tokens
    return []


def _without_blank_end(tokens: list[str]) -> list[str]:
    """Return the tokens without any blank ones at the end."""
    kept = list(tokens)
    while kept and not kept[-1]:
        kept.pop()
    return kept
