"""Builds the token list of a Paraformer's export for funasr_onnx, so that it writes the text that FunASR does.

funasr_onnx has two ways to join tokens. Its default has FunASR's rules for spaces, but raises an error for a token such
as `,` or `e-mail`. The other is meant for SentencePiece: it takes any token, and writes `▁` as a space.
"""

import torch
from funasr.utils.postprocess_utils import isAllAlpha, isAllChinese

from ds_train.backends.funasr.export import onnx_model, paraformer_text
from ds_train.backends.funasr.export.onnx_graph import Outputs
from ds_train.backends.funasr.export.paraformer_text import JOINS_THE_NEXT, NEVER_WRITTEN, TokenTable
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes.base import FUNASR_ONNX
from ds_train.utils.errors import UserError

_AS_PIECES = {"lang": "en-bpe"}
_BLANK_ID = 0
_SKIPPED_IDS = (_BLANK_ID, 2)  # whatever the model has there
_SKIPPED_TOKENS = ("<s>", "</s>", "<unk>")


def token_table(parts: ModelParts) -> tuple[TokenTable, dict[str, str]]:
    """Return the table with which funasr_onnx writes the model's text, and the keys of config.yaml that go with it."""
    tokens = onnx_model.tokens_of(parts, FUNASR_ONNX.name)
    dropped = paraformer_text.dropped_ids(parts, tokens)
    for number in _SKIPPED_IDS:
        if number not in dropped and tokens[number] not in NEVER_WRITTEN:
            raise UserError(
                f"funasr_onnx never writes the token with the id {number}, which in this model is {tokens[number]!r}. "
                "Use --format sherpa."
            )

    if onnx_model.has_pieces(parts):
        return TokenTable(tokens, _blank_out_padding), _AS_PIECES
    if all(number in _SKIPPED_IDS or _is_taken_by_default(token) for number, token in enumerate(tokens)):
        return TokenTable(tokens, _blank_out_padding), {}
    table = paraformer_text.with_own_spaces(tokens, dropped, _BLANK_ID)
    return table._replace(tokens=[token.removesuffix(JOINS_THE_NEXT) for token in table.tokens]), _AS_PIECES


def _is_taken_by_default(token: str) -> bool:
    """Return whether funasr_onnx's default way to join tokens takes this one."""
    is_chinese_or_digits = isAllChinese(token) and "@" not in token  # only FunASR counts `@` as Chinese
    return is_chinese_or_digits or isAllAlpha(token) or JOINS_THE_NEXT in token or token in _SKIPPED_TOKENS


def _blank_out_padding(outputs: Outputs) -> Outputs:
    """Zero Paraformer's scores at padded positions, so that they decode as blanks.

    funasr_onnx drops blanks before it cuts off a batch's padding, and so would take a token from the padding.
    """
    scores, counts = outputs
    is_padding = torch.arange(scores.shape[1])[None, :] >= counts[:, None]
    return scores.masked_fill(is_padding[:, :, None], 0), counts  # argmax then picks the blank, which is token 0
