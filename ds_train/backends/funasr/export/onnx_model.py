"""Checks that a model can become an ONNX graph, and reads from it what both funasr_onnx and sherpa-onnx need."""

from typing import Any

from funasr.frontends.wav_frontend import WavFrontend
from funasr.register import tables

from ds_train.backends.funasr import decoding_options, registry
from ds_train.backends.funasr.model import ModelParts, build_parts
from ds_train.backends.runtimes import sense_voice
from ds_train.checkpoint.weights import Weights, require_matching_shapes
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError

_MODELS = ("Paraformer", "SenseVoiceSmall")  # funasr_onnx has classes of the same names
_FIRST_BYTE = "<0x00>"


def require_exportable(recipe: Recipe, kind: str) -> None:
    """Raise a UserError if the recipe's model cannot be exported in this format, as far as is known before building."""
    name = recipe["model"]
    if name not in _MODELS:
        raise UserError(f"of FunASR's models, --format {kind} is for {' and '.join(_MODELS)}, and this model is {name}")
    if not registry.is_stock(registry.look_up("model", name)):
        raise UserError(f"--format {kind} is for FunASR's own {name}, and this one is from remote_code")
    if name == "Paraformer":
        for part in ("encoder", "predictor", "decoder"):
            if f"{recipe.get(part)}Export" not in getattr(tables, f"{part}_classes"):
                raise UserError(f"FunASR has no ONNX exporter for this model's {part}, {recipe.get(part)}")


def load(recipe: Recipe, tensors: Weights, runtime: str) -> ModelParts:
    """Return the model with these weights, ready to trace. Raise a UserError if the runtime cannot decode like it."""
    parts = build_parts(recipe)
    _require_supported_features(parts, runtime)
    _require_tail_threshold(parts)
    require_matching_shapes(parts.model, tensors)
    parts.model.load_state_dict(tensors, strict=False)
    parts.model.train(False)
    return parts


def default_tags(parts: ModelParts) -> dict[str, Any]:
    """Return SenseVoice's default `language` and `use_itn`, or nothing for Paraformer."""
    if not parts.family.has_tags:
        return {}
    return sense_voice.tags_for(decoding_options.defaults(parts.options, parts.family))


def has_pieces(parts: ModelParts) -> bool:
    """Return whether the tokens are SentencePiece's, which bring their own spaces."""
    return hasattr(parts.tokenizer, "bpemodel")


def require_usable_tokenizer(parts: ModelParts, runtime: str) -> None:
    """Raise a UserError unless the tokenizer is SentencePiece or, for a Paraformer, a list of tokens."""
    if not has_pieces(parts) and (parts.family.has_tags or not parts.tokens):
        raise UserError(f"{runtime} cannot decode with this model's tokenizer, {type(parts.tokenizer).__name__}")


def tokens_of(parts: ModelParts, runtime: str) -> list[str]:
    """Return the model's tokens in the order of their ids. Raise a UserError if the runtime cannot use them."""
    require_usable_tokenizer(parts, runtime)
    if has_pieces(parts):
        tokens = parts.tokenizer.sp.id_to_piece(list(range(parts.options["vocab_size"])))
    else:
        tokens = list(parts.tokens)
    if _FIRST_BYTE in tokens and not parts.family.has_tags:
        raise UserError(f"{runtime} cannot join the bytes of a Paraformer whose tokenizer has byte_fallback")
    return tokens


def cmvn_of(frontend: Any) -> list[list[float]]:
    """Return the shift and the scale of each feature. For a model without CMVN, they change nothing."""
    width = frontend.output_size()
    return [[0.0] * width, [1.0] * width] if frontend.cmvn is None else frontend.cmvn[:, :width].tolist()


def _require_supported_features(parts: ModelParts, runtime: str) -> None:
    """Raise a UserError if the runtime cannot compute this model's features, which are not part of the graph."""
    frontend = parts.frontend
    setting = ""
    if type(frontend) is not WavFrontend:
        setting = f"the frontend {type(frontend).__name__}"
    elif not frontend.snip_edges:
        setting = "frontend_conf.snip_edges=false"
    elif not frontend.upsacle_samples:
        setting = "frontend_conf.upsacle_samples=false"
    elif parts.model.normalize is not None:
        setting = f"normalize={parts.options['normalize']}"
    if setting:
        raise UserError(f"{runtime} cannot compute this model's features, which depend on {setting}")


def _require_tail_threshold(parts: ModelParts) -> None:
    """Raise a UserError for a Paraformer whose predictor has no tail threshold.

    Without one, torch rounds the number of tokens to the nearest, and FunASR's graph rounds it down.
    """
    if not parts.family.has_tags and not parts.model.get_submodule("predictor").tail_threshold:
        raise UserError(
            "FunASR's exporter needs a predictor_conf.tail_threshold above 0, such as the released models' 0.45"
        )
