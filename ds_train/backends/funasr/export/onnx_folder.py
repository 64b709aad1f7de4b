"""Writes the folder for `export --format onnx`, with the files and the file names that `funasr_onnx` expects."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml

from ds_train.backends.base import Exported
from ds_train.backends.funasr.export import examples, funasr_folder, onnx_graph, onnx_model
from ds_train.backends.funasr.export.onnx_graph import Adapter, Outputs
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes import graphs
from ds_train.backends.runtimes.base import FUNASR_ONNX, Description
from ds_train.backends.runtimes.funasr_onnx import CMVN, PARAFORMER_TOKENS, SENSE_VOICE_PIECES
from ds_train.checkpoint.folder import RECIPE, write_assets

_FRONTEND_KEYS = ("fs", "window", "n_mels", "frame_length", "frame_shift", "lfr_m", "lfr_n", "dither")


def write(parts: ModelParts, description: Description, folder: Path) -> Exported:
    """Export the model for funasr_onnx, and check that onnxruntime gives the same outputs as torch."""
    tags = onnx_model.default_tags(parts)
    write_assets(_assets(parts, description.with_defaults(**tags)), folder)
    if parts.family.has_tags:
        funasr_folder.strip_sentencepiece_paths(folder / SENSE_VOICE_PIECES)
    adapter = Adapter(postprocess=None if parts.family.has_tags else _blank_out_padding)
    onnx_graph.write(parts, folder, description.precision, adapter)
    return Exported(
        how_to_load=examples.for_onnx(description.model, tags),
        checks=[graphs.what_was_checked(description.precision)],
        library="onnx",
        why_not_run=FUNASR_ONNX.why_missing,
    )


def _blank_out_padding(outputs: Outputs) -> Outputs:
    """Zero Paraformer's scores at padded positions, so that they decode as blanks.

    funasr_onnx drops blanks before it cuts off a batch's padding, and so would take a token from the padding.
    """
    scores, counts = outputs
    is_padding = torch.arange(scores.shape[1])[None, :] >= counts[:, None]
    return scores.masked_fill(is_padding[:, :, None], 0), counts  # argmax then picks the blank, which is token 0


def _assets(parts: ModelParts, config: dict[str, Any]) -> dict[str, str | Path]:
    """Return the files that funasr_onnx needs beside the graph: the CMVN, the tokens, and config.yaml with `config`.

    Each name maps to a text or a path to copy. Raise a UserError if funasr_onnx cannot use the tokenizer.
    """
    features = {key: getattr(parts.frontend, key) for key in _FRONTEND_KEYS}
    # predictor_bias is left out. With it, funasr_onnx drops the last word if there is no end token; torch keeps it.
    config = config | {"model_conf": {}, "frontend_conf": features}
    assets: dict[str, str | Path] = {CMVN: _cmvn_text(parts.frontend)}

    tokens = onnx_model.tokens_of(parts, FUNASR_ONNX.name)
    if parts.family.has_tags:
        assets[SENSE_VOICE_PIECES] = Path(parts.tokenizer.bpemodel)
    else:
        assets[PARAFORMER_TOKENS] = json.dumps(tokens)
        if hasattr(parts.tokenizer, "bpemodel"):
            config["lang"] = "en-bpe"  # this makes funasr_onnx join pieces into words
    return assets | {RECIPE: yaml.safe_dump(config)}


def _cmvn_text(frontend: Any) -> str:
    """Return the frontend's CMVN in Kaldi's text format."""
    lines = ["<Nnet>"]
    for step, values in zip(("<AddShift>", "<Rescale>"), onnx_model.cmvn_of(frontend), strict=True):
        lines.append(f"{step} {len(values)} {len(values)}")
        lines.append(f"<LearnRateCoef> 0 [ {' '.join(map(str, values))} ]")
    return "\n".join([*lines, "</Nnet>"]) + "\n"
