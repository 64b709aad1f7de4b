"""Builds the token list of an export for sherpa-onnx, so that it joins a Paraformer's tokens as FunASR does.

sherpa-onnx writes every token up to the first end token, and has its own rules for spaces. It adds no space after a
token that ends in `@@`, and it writes a leading `▁` as a space. So each token gets `@@`, and each space is a `▁`.
"""

from functools import partial
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from funasr.utils.postprocess_utils import isAllAlpha, isAllChinese

from ds_train.backends.funasr.export import onnx_model
from ds_train.backends.funasr.export.onnx_graph import Outputs, Postprocess
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes.base import SHERPA
from ds_train.utils.errors import UserError

_END = "</s>"
_JOINS_THE_NEXT = "@@"
_SPACE = "▁"
_FIRST_BYTE = "<0x00>"
_HIGHEST_BYTE_OF_BYTE_BPE = 0xC6  # in UTF-8, it begins letters such as ƙ and ư
_NEVER_WRITTEN = ("<s>", _END, "<unk>", "<OOV>")  # by FunASR, unless the tokenizer is SentencePiece


class TokenTable(NamedTuple):
    """The tokens of tokens.txt, and the graph's last step, which gives a score for each of them."""

    tokens: list[str]
    postprocess: Postprocess | None = None


def token_table(parts: ModelParts) -> TokenTable:
    """Return the table with which sherpa-onnx writes the model's text, or raise a UserError if there is none."""
    tokens = onnx_model.tokens_of(parts, SHERPA.name)
    for token in tokens:
        if len(token.encode().split()) > 1:
            raise UserError(f"sherpa-onnx cannot read the token {token!r}, which has white space in it")
    model: Any = parts.model
    tokens = [token.strip(" \t\r\n") or _SPACE for token in tokens]
    if _looks_like_byte_bpe(tokens):
        tokens[model.blank_id] += "∅"  # it has a higher byte, and the blank is never written
    if parts.family.has_tags:
        return TokenTable(tokens)
    if _END not in tokens:
        raise UserError(f"sherpa-onnx needs the token {_END} to end a Paraformer's text, and this model has none")
    if _FIRST_BYTE in tokens:
        raise UserError("sherpa-onnx cannot join the bytes of a Paraformer whose tokenizer has byte_fallback")

    has_pieces = hasattr(parts.tokenizer, "bpemodel")  # those of SentencePiece bring their own spaces
    dropped = {model.blank_id, model.sos, model.eos}
    if not has_pieces:
        dropped |= {number for number, token in enumerate(tokens) if token in _NEVER_WRITTEN}
    end_tokens_last = partial(_end_tokens_last, dropped, tokens.index(_END))
    if has_pieces or not any(map(isAllAlpha, tokens)):
        return TokenTable(list(map(_joined, tokens)), end_tokens_last)
    return _with_own_spaces(tokens, end_tokens_last)


def _looks_like_byte_bpe(tokens: list[str]) -> bool:
    """Return whether sherpa-onnx would take these for the tokens of a byte-level BPE, and so write `▁` as it is."""
    return max("".join(tokens).replace(_SPACE, "").encode()) == _HIGHEST_BYTE_OF_BYTE_BPE


def _joined(token: str) -> str:
    """Return the token with the mark that keeps sherpa-onnx from adding a space after it."""
    return token if token == _END else token.removesuffix(_JOINS_THE_NEXT) + _JOINS_THE_NEXT


def _is_one_letter(token: str) -> bool:
    return len(token) == 1 and token in ascii_letters


def _is_a_subword(token: str) -> bool:
    return token.endswith(_JOINS_THE_NEXT)


def _may_follow_a_space(token: str) -> bool:
    return token not in (_END, _SPACE) and not isAllChinese(token)


def _end_tokens_last(dropped: set[int], end_id: int, outputs: Outputs) -> Outputs:
    """Return Paraformer's scores with the text's positions first, and with the end token winning at all the others.

    The others are the padding, since sherpa-onnx ignores the counts, and those where a `dropped` token wins.
    """
    scores, counts = outputs
    positions = torch.arange(scores.shape[1])[None, :]
    best = scores.argmax(-1)
    is_dropped = positions >= counts[:, None]
    for token in sorted(dropped):
        is_dropped = is_dropped | (best == token)
    only_the_end = (torch.arange(scores.shape[2]) == end_id).to(scores.dtype) - 1
    scores = torch.where(is_dropped[:, :, None], only_the_end, scores)
    order = (positions + is_dropped.long() * scores.shape[1]).argsort(dim=1)
    return scores.gather(1, order[:, :, None].expand_as(scores)), counts


def _with_own_spaces(tokens: list[str], end_tokens_last: Postprocess) -> TokenTable:
    """Return a table that lists each token twice, the second time after a space, and in which the graph chooses.

    As in FunASR, a space follows a token of letters that is no subword, unless Chinese or a digit comes next. Words of
    one letter are joined into an abbreviation.
    """
    questions = (isAllAlpha, _may_follow_a_space, _is_one_letter, _is_a_subword)
    answers = torch.tensor([[float(question(token)) for question in questions] for token in tokens])

    def postprocess(outputs: Outputs) -> Outputs:
        scores, counts = end_tokens_last(outputs)
        ends_a_word, takes_a_space, is_a_letter, is_a_subword = answers[scores.argmax(-1)].unbind(2)
        stands_alone = is_a_letter * (1 - _of_the_token_before(is_a_subword))
        is_in_an_abbreviation = stands_alone * _of_the_token_before(stands_alone)
        is_spaced = (_of_the_token_before(ends_a_word) * takes_a_space * (1 - is_in_an_abbreviation))[:, :, None]
        # The copy that is not wanted scores 1 less, so the other one wins.
        return torch.cat([scores - is_spaced, scores - (1 - is_spaced)], dim=-1), counts

    joined = list(map(_joined, tokens))
    return TokenTable([*joined, *(_SPACE + token for token in joined)], postprocess)


def _of_the_token_before(values: torch.Tensor) -> torch.Tensor:
    """Return each utterance's values one position later, with 0 at the first."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], dim=1)
