"""Writes the folder for `export --format sherpa`: the graph with sherpa-onnx's metadata, and the tokens."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from ds_train.backends.base import Exported
from ds_train.backends.funasr.export import examples, onnx_graph, onnx_model
from ds_train.backends.funasr.export.onnx_graph import Outputs
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes import graphs, sense_voice
from ds_train.backends.runtimes.base import SHERPA, Description
from ds_train.backends.runtimes.sherpa import TOKENS
from ds_train.checkpoint.folder import RECIPE, write_assets
from ds_train.speech.scoring.error_rates import is_written_without_spaces
from ds_train.utils.errors import UserError

_FIXED_FEATURES = {"window": "hamming", "frame_length": 25, "frame_shift": 10}
_END = "</s>"  # Paraformer's text stops at this token
_JOINS_THE_NEXT = "@@"
_SPACE = "▁"
_ABOUT_DITHER = (
    "The model was trained with dither, which sherpa-onnx does not add. If your audio has exact silence, train with "
    "frontend_conf.dither=0."
)


def write(parts: ModelParts, description: Description, folder: Path) -> Exported:
    """Export the model for sherpa-onnx, and check that onnxruntime gives the same outputs as torch."""
    for name, fixed in _FIXED_FEATURES.items():
        if (value := getattr(parts.frontend, name)) != fixed:
            raise UserError(
                f"sherpa-onnx cannot compute this model's features, which depend on frontend_conf.{name}={value}. "
                f"It has only {fixed}. Use --format onnx."
            )
    tokens = _tokens(parts)
    finish = None if parts.family.has_tags else partial(_text_then_ends, parts.model, tokens.index(_END))
    onnx_graph.write(parts, folder, description.precision, finish, _metadata(parts, len(tokens)))

    description = description.model_copy(update={"mels": parts.frontend.n_mels})
    tags = onnx_model.default_tags(parts)
    files = {
        TOKENS: "".join(f"{token} {number}\n" for number, token in enumerate(tokens)),
        RECIPE: yaml.safe_dump(description.with_defaults(**tags)),
    }
    write_assets(files, folder)
    return Exported(
        how_to_load=examples.for_sherpa(description, tags),
        checks=[graphs.what_was_checked(description.precision)],
        library=SHERPA.name,
        advice=_ABOUT_DITHER if parts.frontend.dither else "",
    )


def _tokens(parts: ModelParts) -> list[str]:
    """Return the tokens as sherpa-onnx has to see them, or raise a UserError if it cannot decode with them."""
    tokens = onnx_model.tokens_of(parts, SHERPA.name)
    for token in tokens:
        if len(token.encode().split()) > 1:
            raise UserError(f"sherpa-onnx cannot read the token {token!r}, which has white space in it")
    tokens = [token.strip(" \t\r\n") for token in tokens]  # it reads a line without a token as a space
    if parts.family.has_tags:
        return tokens
    if _END not in tokens:
        raise UserError(f"sherpa-onnx needs the token {_END} to end a Paraformer's text, and this model has none")
    if hasattr(parts.tokenizer, "bpemodel"):  # SentencePiece's pieces bring their own spaces
        return [token if token == _END else token + _JOINS_THE_NEXT for token in tokens]
    has_subwords = any(token.endswith(_JOINS_THE_NEXT) and _is_foreign_word(token[:-2]) for token in tokens)
    return [_spaced_as_in_funasr(token, has_subwords) for token in tokens]


def _spaced_as_in_funasr(token: str, has_subwords: bool) -> str:
    """Return a Paraformer's token with the mark that makes sherpa-onnx space it as FunASR does.

    sherpa-onnx would part digits, and join words that are not in ASCII. A subword of those may also continue a word,
    and so can have no space.
    """
    if token.isascii() and token.isdigit():
        return token + _JOINS_THE_NEXT
    return _SPACE + token if _is_foreign_word(token) and not has_subwords else token


def _is_foreign_word(token: str) -> bool:
    """Return whether a token is of letters, starts outside ASCII, and is in a script that has spaces."""
    return token.isalpha() and not token[0].isascii() and not is_written_without_spaces([token])


def _text_then_ends(model: Any, end_id: int, outputs: Outputs) -> Outputs:
    """Return Paraformer's scores with the text's positions first, and with the end token winning at all the others.

    sherpa-onnx ignores the counts, and writes every token up to the first end token. Torch ignores the padding, and
    drops each blank, start and end token.
    """
    scores, counts = outputs
    positions = torch.arange(scores.shape[1])[None, :]
    best = scores.argmax(-1)
    is_dropped = positions >= counts[:, None]
    for token in (model.blank_id, model.sos, model.eos):
        is_dropped = is_dropped | (best == token)
    only_the_end = (torch.arange(scores.shape[2]) == end_id).to(scores.dtype) - 1
    scores = torch.where(is_dropped[:, :, None], only_the_end, scores)
    order = (positions + is_dropped.long() * scores.shape[1]).argsort(dim=1)
    return scores.gather(1, order[:, :, None].expand_as(scores)), counts


def _metadata(parts: ModelParts, token_count: int) -> dict[str, str]:
    """Return what sherpa-onnx reads from the graph: how to stack and normalise frames, and SenseVoice's tag ids."""
    frontend, model = parts.frontend, parts.model
    shift, scale = (",".join(map(str, values)) for values in onnx_model.cmvn_of(frontend))
    values = {
        "model_type": "sense_voice_ctc" if parts.family.has_tags else "paraformer",
        "vocab_size": token_count,
        "lfr_window_size": frontend.lfr_m,
        "lfr_window_shift": frontend.lfr_n,
        "neg_mean": shift,
        "inv_stddev": scale,
    }
    if parts.family.has_tags:
        values |= _sense_voice_metadata(model)
    return {key: str(value) for key, value in values.items()}


def _sense_voice_metadata(model: Any) -> dict[str, int]:
    """Return the ids of SenseVoice's blank and tags. Its samples are in the range of 16-bit numbers."""
    return {
        "normalize_samples": 0,
        "blank_id": model.blank_id,
        "with_itn": model.textnorm_dict["withitn"],
        "without_itn": model.textnorm_dict["woitn"],
        **{f"lang_{language}": model.lid_dict[language] for language in sense_voice.LANGUAGES},
    }
