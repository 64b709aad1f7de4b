"""Opens, checks, quantises and saves ONNX graphs. onnx and onnxruntime are optional, so each function imports them."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ds_train.backends.runtimes.base import FULL_PRECISION
from ds_train.checkpoint.exports import GRAPH
from ds_train.utils.errors import RunError, one_line
from ds_train.utils.log import announce

NOT_THE_MODEL = "the ONNX graph is not the model, so nothing was exported"

_WEIGHTS = f"{GRAPH}.data"
_TOLERANCE = 1e-3  # of the largest score
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit is 2 GB, and the graph itself needs some of that


def open_session(folder: Path) -> Any:
    """Return onnxruntime's session for the folder's graph, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors need no log line, because they are also raised
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(str(folder / GRAPH), options, providers=["CPUExecutionProvider"])


def run(session: Any, inputs: Mapping[str, np.ndarray]) -> list[torch.Tensor]:
    """Return the outputs of a graph that has just been traced, or raise a RunError if it fails."""
    try:
        return list(map(torch.from_numpy, session.run(None, dict(inputs))))
    except Exception as error:
        raise RunError(f"onnxruntime cannot run the exported graph: {one_line(error)}") from error


def require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise a RunError if onnxruntime's scores differ from torch's by more than the tolerance."""
    if found.shape != expected.shape:
        shapes = f"{list(found.shape)}, and torch of {list(expected.shape)}"
        raise RunError(f"{NOT_THE_MODEL}: onnxruntime gives scores of shape {shapes}")
    gap = (found - expected).abs().max()
    if not gap <= _TOLERANCE * expected.abs().max():
        raise RunError(f"{NOT_THE_MODEL}: the scores of onnxruntime and torch differ by up to {gap:.2g}")


def what_was_checked(precision: str) -> str:
    """Return the phrase that says how a graph was compared with torch."""
    when = "" if precision == FULL_PRECISION else " before quantising"
    return f"onnxruntime agrees with torch{when}, at other lengths and batch sizes than were traced"


def save(traced: Path, folder: Path, precision: str, metadata: Mapping[str, str] | None = None) -> None:
    """Write the graph in the scratch folder `traced` into `folder`, in this precision and with the metadata.

    The weights of a graph that is too large for one file go into model.onnx.data.
    """
    import onnx

    if precision != FULL_PRECISION:
        traced = _quantized(traced)
    model = onnx.load(str(traced / GRAPH))
    onnx.helper.set_model_props(model, dict(metadata or {}))
    is_large = sum(path.stat().st_size for path in traced.iterdir() if path.is_file()) > _LARGEST_FILE
    onnx.save(model, str(folder / GRAPH), save_as_external_data=is_large, location=_WEIGHTS)
    if is_large:  # onnx makes this file private, so that a server's account could not read it
        shutil.copymode(folder / GRAPH, folder / _WEIGHTS)


def _quantized(traced: Path) -> Path:
    """Write the graph with its matrix products in 8 bits into a new folder within its own, and return that.

    The weights are unsigned, as SenseVoice needs them in sherpa-onnx. Convolutions stay in fp32.
    """
    from onnxruntime.quantization import QuantType, quantize_dynamic

    announce("quantising the graph")
    folder = traced / "int8"
    folder.mkdir()
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "weight_type": QuantType.QUInt8}
    logging.disable(logging.WARNING)  # it advises, on the root logger, steps that only static quantisation needs
    try:
        quantize_dynamic(traced / GRAPH, folder / GRAPH, use_external_data_format=True, **options)
    finally:
        logging.disable(logging.NOTSET)
    return folder
