"""The last steps of a Paraformer's graph, which drop tokens and set spaces as FunASR does when it writes a text.

Each runtime has its own rules for that, and none has FunASR's.
"""

from string import ascii_letters
from typing import Any, NamedTuple

import torch
from funasr.utils.postprocess_utils import isAllAlpha, isAllChinese

from ds_train.backends.funasr.export.onnx_graph import Outputs, Postprocess
from ds_train.backends.funasr.export.onnx_model import has_pieces
from ds_train.backends.funasr.model import ModelParts

JOINS_THE_NEXT = "@@"
SPACE = "▁"
NEVER_WRITTEN = ("<s>", "</s>", "<unk>", "<OOV>")  # by FunASR, unless the tokenizer is SentencePiece


class TokenTable(NamedTuple):
    """The tokens that a runtime reads, and the graph's last step, which gives a score for each of them."""

    tokens: list[str]
    postprocess: Postprocess | None = None


def dropped_ids(parts: ModelParts, tokens: list[str]) -> set[int]:
    """Return the ids of the tokens that FunASR leaves out of a text."""
    model: Any = parts.model
    by_name = set() if has_pieces(parts) else {number for number, token in enumerate(tokens) if token in NEVER_WRITTEN}
    return {model.blank_id, model.sos, model.eos, *by_name}


def text_first(dropped: set[int], filler_id: int, outputs: Outputs) -> Outputs:
    """Return Paraformer's scores with the text's positions first, and with a filler token winning at all the others.

    The others are a batch's padding, and the positions where a `dropped` token wins.
    """
    scores, counts = outputs
    positions = torch.arange(scores.shape[1])[None, :]
    best = scores.argmax(-1)
    is_dropped = positions >= counts[:, None]
    for token in sorted(dropped):
        is_dropped = is_dropped | (best == token)
    only_the_filler = (torch.arange(scores.shape[2]) == filler_id).to(scores.dtype) - 1
    scores = torch.where(is_dropped[:, :, None], only_the_filler, scores)
    order = (positions + is_dropped.long() * scores.shape[1]).argsort(dim=1)
    return scores.gather(1, order[:, :, None].expand_as(scores)), counts


def with_own_spaces(tokens: list[str], dropped: set[int], filler_id: int) -> TokenTable:
    """Return a table that lists each token twice, the second time after a `▁`, and in which the graph chooses.

    As in FunASR, a space follows a token of letters that is no subword, unless Chinese or a digit comes next. Words of
    one letter are joined into an abbreviation. The text comes first, as in `text_first`.
    """
    questions = (_may_follow_a_space, isAllAlpha, _is_one_letter, _is_a_subword)
    answers = torch.tensor([[float(question(token)) for question in questions] for token in tokens])
    answers[filler_id] = 0

    def postprocess(outputs: Outputs) -> Outputs:
        scores, counts = text_first(dropped, filler_id, outputs)
        takes_a_space, ends_a_word, is_a_letter, is_a_subword = answers[scores.argmax(-1)].unbind(2)
        stands_alone = is_a_letter * (1 - _of_the_token_before(is_a_subword))
        is_in_an_abbreviation = stands_alone * _of_the_token_before(stands_alone)
        is_spaced = (_of_the_token_before(ends_a_word) * takes_a_space * (1 - is_in_an_abbreviation))[:, :, None]
        # The copy that is not wanted scores 1 less, so the other one wins.
        return torch.cat([scores - is_spaced, scores - (1 - is_spaced)], dim=-1), counts

    return TokenTable([*tokens, *(SPACE + token for token in tokens)], postprocess)


def _may_follow_a_space(token: str) -> bool:
    return token != SPACE and not isAllChinese(token)


def _is_one_letter(token: str) -> bool:
    return len(token) == 1 and token in ascii_letters


def _is_a_subword(token: str) -> bool:
    return token.endswith(JOINS_THE_NEXT)


def _of_the_token_before(values: torch.Tensor) -> torch.Tensor:
    """Return each utterance's values one position later, with 0 at the first."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], dim=1)
