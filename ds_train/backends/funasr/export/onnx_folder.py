"""Writes the folder for `export --format onnx`, with the files and the file names that `funasr_onnx` expects."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
import yaml
from funasr.frontends.wav_frontend import WavFrontend
from funasr.register import tables

from ds_train.backends.base import Exported
from ds_train.backends.funasr import decoding_options, registry
from ds_train.backends.funasr.export import examples, funasr_folder
from ds_train.backends.funasr.model import ModelParts, build_parts
from ds_train.checkpoint.folder import RECIPE, write_assets
from ds_train.checkpoint.weights import Weights, require_matching_shapes
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce

_MODELS = ("Paraformer", "SenseVoiceSmall")  # funasr_onnx has classes of the same names
_FRONTEND_KEYS = ("fs", "window", "n_mels", "frame_length", "frame_shift", "lfr_m", "lfr_n", "dither")
_SENSE_VOICE_PIECES = "chn_jpn_yue_eng_ko_spectok.bpe.model"


def require_exportable(recipe: Recipe) -> None:
    """Raise a UserError if the recipe's model cannot be exported to ONNX, as far as is known before building it."""
    name = recipe["model"]
    if name not in _MODELS:
        raise UserError(f"--format onnx is for {' and '.join(_MODELS)}, and this model is {name}")
    if not registry.is_stock(registry.look_up("model", name)):
        raise UserError(f"--format onnx is for FunASR's own {name}, and this one is from remote_code")
    if name == "Paraformer":
        for part in ("encoder", "predictor", "decoder"):
            if f"{recipe.get(part)}Export" not in getattr(tables, f"{part}_classes"):
                raise UserError(f"FunASR has no ONNX exporter for this model's {part}, {recipe.get(part)}")
    if not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        raise UserError("--format onnx needs onnx and onnxruntime. Install ds-train with its `onnx` extra.")


def write(recipe: Recipe, tensors: Weights, folder: Path) -> Exported:
    """Export the model to ONNX in the folder, and check that onnxruntime gives the same outputs as torch.

    Return the code that loads the export, and the checks that it passed.
    """
    from ds_train.backends.funasr.export import onnx_graph  # onnxruntime is optional

    parts = build_parts(recipe)
    _require_supported_features(parts)
    _require_tail_threshold(parts)
    assets = _assets(parts)
    write_assets(assets, folder)
    funasr_folder.strip_sentencepiece_paths(recipe, assets, folder)
    require_matching_shapes(parts.model, tensors)
    parts.model.load_state_dict(tensors, strict=False)
    parts.model.train(False)

    announce("tracing the model")
    onnx_graph.write(parts, folder)
    announce("comparing onnxruntime with torch")
    onnx_graph.require_same_outputs(parts, folder)

    options = decoding_options.defaults(recipe, parts.family)
    if options.get("language") not in getattr(parts.model, "lid_dict", ()):  # the torch model treats it as `auto`
        options.pop("language", None)
    return Exported(
        how_to_load=examples.for_onnx(recipe["model"], options),
        checks=["onnxruntime agrees with torch, at other lengths and batch sizes than were traced"],
    )


def _require_supported_features(parts: ModelParts) -> None:
    """Raise a UserError if funasr_onnx cannot compute this model's features.

    Features are not part of the graph: funasr_onnx computes them, in one way only.
    """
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
        raise UserError(f"funasr_onnx cannot compute this model's features, which depend on {setting}")


def _require_tail_threshold(parts: ModelParts) -> None:
    """Raise a UserError for a Paraformer whose predictor has no tail threshold.

    Without one, torch rounds the number of tokens to the nearest, and FunASR's graph rounds it down.
    """
    if not parts.family.has_tags and not parts.model.get_submodule("predictor").tail_threshold:
        raise UserError(
            "FunASR's exporter needs a predictor_conf.tail_threshold above 0, such as the released models' 0.45"
        )


def _assets(parts: ModelParts) -> dict[str, str | Path]:
    """Return the files that funasr_onnx needs beside the graph: config.yaml, the CMVN and the tokens.

    Each name maps to a text or a path to copy. Raise a UserError if funasr_onnx cannot use the tokenizer.
    """
    frontend = parts.frontend
    features = {key: getattr(frontend, key) for key in _FRONTEND_KEYS}
    # predictor_bias is left out. With it, funasr_onnx drops the last word if there is no end token; torch keeps it.
    config: dict[str, Any] = {"model_conf": {}, "frontend_conf": features}
    assets: dict[str, str | Path] = {"am.mvn": _cmvn_text(frontend)}

    pieces = getattr(parts.tokenizer, "bpemodel", None)
    if parts.family.has_tags and pieces:
        assets[_SENSE_VOICE_PIECES] = Path(pieces)
    elif parts.family.has_tags or not (pieces or parts.tokens):
        raise UserError(f"funasr_onnx cannot decode with this model's tokenizer, {type(parts.tokenizer).__name__}")
    elif pieces:
        config["lang"] = "en-bpe"  # this makes funasr_onnx join pieces into words
        assets["tokens.json"] = json.dumps(parts.tokenizer.sp.id_to_piece(list(range(parts.options["vocab_size"]))))
    else:
        assets["tokens.json"] = json.dumps(parts.tokens)
    return assets | {RECIPE: yaml.safe_dump(config)}


def _cmvn_text(frontend: Any) -> str:
    """Return the frontend's CMVN in Kaldi's text format.

    funasr_onnx needs the file, so a model without CMVN gets one that changes nothing.
    """
    width = frontend.output_size()
    shift, scale = torch.zeros(width), torch.ones(width)
    if frontend.cmvn is not None:
        shift, scale = frontend.cmvn[:, :width]

    lines = ["<Nnet>"]
    for step, values in (("<AddShift>", shift), ("<Rescale>", scale)):
        lines.append(f"{step} {width} {width}")
        lines.append(f"<LearnRateCoef> 0 [ {' '.join(map(str, values.tolist()))} ]")
    return "\n".join([*lines, "</Nnet>"]) + "\n"
