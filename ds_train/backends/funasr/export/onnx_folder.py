"""Writes the folder for `export --format onnx`, with the files and the file names that `funasr_onnx` expects."""

import json
from pathlib import Path
from typing import Any

import yaml

from ds_train.backends.base import Exported
from ds_train.backends.funasr.export import examples, funasr_folder, onnx_graph, onnx_model, onnx_tokens
from ds_train.backends.funasr.export.onnx_graph import Adapter
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes import graphs
from ds_train.backends.runtimes.base import FUNASR_ONNX, Description
from ds_train.backends.runtimes.funasr_onnx import CMVN, PARAFORMER_TOKENS, SENSE_VOICE_PIECES
from ds_train.checkpoint.folder import RECIPE, write_assets

_FRONTEND_KEYS = ("fs", "window", "n_mels", "frame_length", "frame_shift", "lfr_m", "lfr_n", "dither")


def write(parts: ModelParts, description: Description, folder: Path) -> Exported:
    """Export the model for funasr_onnx, and check that onnxruntime gives the same outputs as torch."""
    tags = onnx_model.default_tags(parts)
    features = {key: getattr(parts.frontend, key) for key in _FRONTEND_KEYS}
    # predictor_bias is left out. With it, funasr_onnx drops the last word if there is no end token; torch keeps it.
    config = description.with_defaults(**tags) | {"model_conf": {}, "frontend_conf": features}
    if parts.family.has_tags:
        _write_pieces(parts, folder)
        adapter = Adapter()
    else:
        table, how_to_join = onnx_tokens.token_table(parts)
        write_assets({PARAFORMER_TOKENS: json.dumps(table.tokens)}, folder)
        config |= how_to_join
        adapter = Adapter(postprocess=table.postprocess)
    write_assets({CMVN: _cmvn_text(parts.frontend), RECIPE: yaml.safe_dump(config)}, folder)
    onnx_graph.write(parts, folder, description.precision, adapter)
    return Exported(
        how_to_load=examples.for_onnx(description.model, tags),
        checks=[graphs.what_was_checked(description.precision)],
        library="onnx",
        why_not_run=FUNASR_ONNX.why_missing,
    )


def _write_pieces(parts: ModelParts, folder: Path) -> None:
    """Write SenseVoice's SentencePiece model. Raise a UserError if it has another tokenizer."""
    onnx_model.require_usable_tokenizer(parts, FUNASR_ONNX.name)
    write_assets({SENSE_VOICE_PIECES: Path(parts.tokenizer.bpemodel)}, folder)
    funasr_folder.strip_sentencepiece_paths(folder / SENSE_VOICE_PIECES)


def _cmvn_text(frontend: Any) -> str:
    """Return the frontend's CMVN in Kaldi's text format."""
    lines = ["<Nnet>"]
    for step, values in zip(("<AddShift>", "<Rescale>"), onnx_model.cmvn_of(frontend), strict=True):
        lines.append(f"{step} {len(values)} {len(values)}")
        lines.append(f"<LearnRateCoef> 0 [ {' '.join(map(str, values))} ]")
    return "\n".join([*lines, "</Nnet>"]) + "\n"
