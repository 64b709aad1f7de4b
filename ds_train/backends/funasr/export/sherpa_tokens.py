"""Builds the token list of an export for sherpa-onnx, so that it joins a Paraformer's tokens as FunASR does.

sherpa-onnx writes every token up to the first end token, and has its own rules for spaces. It adds no space after a
token that ends in `@@`, and it writes a leading `▁` as a space. So each token gets `@@`, and each space is a `▁`.
"""

from functools import partial
from typing import Any

from funasr.utils.postprocess_utils import isAllAlpha

from ds_train.backends.funasr.export import onnx_model, paraformer_text
from ds_train.backends.funasr.export.paraformer_text import JOINS_THE_NEXT, SPACE, TokenTable
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes.base import SHERPA
from ds_train.utils.errors import UserError

_END = "</s>"
_HIGHEST_BYTE_OF_BYTE_BPE = 0xC6  # in UTF-8, it begins letters such as ƙ and ư


def token_table(parts: ModelParts) -> TokenTable:
    """Return the table with which sherpa-onnx writes the model's text, or raise a UserError if there is none."""
    tokens = _readable_tokens(parts)
    if parts.family.has_tags:
        return TokenTable(tokens)
    if _END not in tokens:
        raise UserError(f"sherpa-onnx needs the token {_END} to end a Paraformer's text, and this model has none")

    dropped, end_id = paraformer_text.dropped_ids(parts, tokens), tokens.index(_END)
    if onnx_model.has_pieces(parts) or not any(map(isAllAlpha, tokens)):
        table = TokenTable(tokens, partial(paraformer_text.text_first, dropped, end_id))
    else:
        table = paraformer_text.with_own_spaces(tokens, dropped, end_id)
    return table._replace(tokens=list(map(_joined, table.tokens)))


def _readable_tokens(parts: ModelParts) -> list[str]:
    """Return the model's tokens in a form that sherpa-onnx reads rightly, or raise a UserError if one has none."""
    tokens = onnx_model.tokens_of(parts, SHERPA.name)
    for token in tokens:
        if len(token.encode().split()) > 1:
            raise UserError(f"sherpa-onnx cannot read the token {token!r}, which has white space in it")
    tokens = [token.strip(" \t\r\n") or SPACE for token in tokens]
    if _looks_like_byte_bpe(tokens):
        model: Any = parts.model
        tokens[model.blank_id] += "∅"  # it has a higher byte, and the blank is never written
    return tokens


def _looks_like_byte_bpe(tokens: list[str]) -> bool:
    """Return whether sherpa-onnx would take these for the tokens of a byte-level BPE, and so write `▁` as it is."""
    return max("".join(tokens).replace(SPACE, "").encode()) == _HIGHEST_BYTE_OF_BYTE_BPE


def _joined(token: str) -> str:
    """Return the token with the mark that keeps sherpa-onnx from adding a space after it."""
    return token if token == _END else token.removesuffix(JOINS_THE_NEXT) + JOINS_THE_NEXT
