"""Traces a model with FunASR's ONNX exporter, and compares onnxruntime's outputs with torch's."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

from ds_train.backends.funasr.model import ModelParts
from ds_train.utils.errors import RunError, one_line
from ds_train.utils.log import quietly
from ds_train.utils.patching import Patches

GRAPH = "model.onnx"
Inputs = tuple[torch.Tensor, ...]
Outputs = tuple[torch.Tensor, torch.Tensor]  # scores of shape (batch, position, token), and each utterance's length

# Test batches, as frames per utterance. The trace has two utterances of up to 30, and FunASR's masks are made for 512.
_BATCHES = ((17,), (90, 41, 63), (600,))
_TOLERANCE = 1e-3  # of the largest score
_AUTO_LANGUAGE = 0  # these are rows of SenseVoice's table of queries
_EVENT_AND_EMOTION = (1, 2)
_WITHOUT_TEXT_NORM = 15


def write(parts: ModelParts, folder: Path) -> None:
    """Trace the model, and write model.onnx into the folder. The exporter modifies its model, so it gets a copy."""
    names = {key: parts.options.get(key) for key in ("encoder", "predictor", "decoder")}
    try:
        with quietly(), warnings.catch_warnings(), Patches() as patches:
            from funasr.utils.export_utils import export  # importing it turns all warnings off

            warnings.simplefilter("ignore")
            patches.wrap(torch.onnx, "export", partial(_trace, parts))
            export(copy.deepcopy(parts.model), output_dir=str(folder), init_param="", device="cpu", **names)
    except Exception as error:
        raise RunError(f"FunASR's exporter failed: {one_line(error)}") from error


def _trace(
    parts: ModelParts, export: Callable[..., Any], model: nn.Module, _: Inputs, path: str, **options: Any
) -> None:
    """Call `torch.onnx.export` with example inputs that fit this model, and with the TorchScript tracer.

    FunASR's example inputs fit only the released models, and it does not select the tracer that its code needs. A
    Paraformer first gets a hook that zeroes its scores at padded positions.
    """
    if not parts.family.has_tags:
        model.register_forward_hook(_blank_out_padding)
    export(model, _test_inputs(parts, (6, 30)), path, **options, dynamo=False)


def _blank_out_padding(_model: nn.Module, _inputs: Inputs, outputs: Outputs) -> Outputs:
    """Zero the scores at padded positions, so that they decode as blanks.

    This is a forward hook. funasr_onnx drops blanks before it cuts off a batch's padding, and so would take a token
    from the padding.
    """
    scores, counts = outputs
    is_padding = torch.arange(scores.shape[1])[None, :] >= counts[:, None]
    return scores.masked_fill(is_padding[:, :, None], 0), counts  # argmax then picks the blank, which is token 0


def _test_inputs(parts: ModelParts, frames: tuple[int, ...]) -> Inputs:
    """Return test inputs for the ONNX graph: features of seeded noise, their lengths, and SenseVoice's tag ids.

    `frames` gives each utterance's length.
    """
    frontend = parts.frontend
    generator = torch.Generator().manual_seed(sum(frames))
    step = frontend.fs * frontend.frame_shift * frontend.lfr_n // 1000
    loudness = torch.rand(len(frames), max(frames), generator=generator).repeat_interleave(step, dim=1) ** 4
    noise = torch.randn(loudness.shape, generator=generator) * loudness / 10
    features, lengths = frontend(noise, [count * step for count in frames])

    if not parts.family.has_tags:
        return features, lengths.int()
    queries = (torch.full([len(frames)], row, dtype=torch.int32) for row in (_AUTO_LANGUAGE, _WITHOUT_TEXT_NORM))
    return features, lengths.int(), *queries


def require_same_outputs(parts: ModelParts, folder: Path) -> None:
    """Raise a RunError unless the exported graph and the torch model agree on a few test batches."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors need no log line, because they are also raised
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(folder / GRAPH), options, providers=["CPUExecutionProvider"])
    in_torch = _run_sense_voice if parts.family.has_tags else _run_paraformer

    compared = 0
    for frames in _BATCHES:
        inputs = _test_inputs(parts, frames)
        with torch.no_grad():
            expected = in_torch(parts.model, *inputs)
        if expected is None:
            continue
        feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
        try:
            scores, counts = map(torch.from_numpy, session.run(None, feed))
        except Exception as error:
            raise RunError(f"onnxruntime cannot run the exported graph: {one_line(error)}") from error
        _require_close((scores, counts), expected)
        compared += 1
    if not compared:
        raise RunError("this Paraformer predicts no token for any test input, so its graph cannot be checked")


def _require_close(found: Outputs, expected: Outputs) -> None:
    """Raise a RunError if onnxruntime's lengths differ from torch's, or its scores by more than the tolerance."""
    refusal = "the ONNX graph is not the model, so nothing was exported"
    counts = expected[1].tolist()
    if found[1].tolist() != counts:
        raise RunError(f"{refusal}: onnxruntime gives outputs of lengths {found[1].tolist()}, and torch of {counts}")
    for theirs, ours, count in zip(found[0], expected[0], counts, strict=True):
        if count == 0:
            continue
        gap = (theirs[:count] - ours[:count]).abs().max()
        if not gap <= _TOLERANCE * ours[:count].abs().max():
            raise RunError(f"{refusal}: the scores of onnxruntime and torch differ by up to {gap:.2g}")


def _run_paraformer(model: Any, features: torch.Tensor, lengths: torch.Tensor) -> Outputs | None:
    """Run Paraformer in torch as its `inference` does, and return its scores and token counts.

    Return None if it predicts no token.
    """
    encoded, encoded_lengths = model.encode(features.clone(), lengths)  # the encoder scales its input in place
    embeddings, counts, *_ = model.calc_predictor(encoded, encoded_lengths)
    counts = counts.round().long()
    if counts.max() < 1:
        return None
    scores, _ = model.cal_decoder_with_predictor(encoded, encoded_lengths, embeddings, counts)
    return scores, counts


def _run_sense_voice(
    model: Any, features: torch.Tensor, lengths: torch.Tensor, language: torch.Tensor, text_norm: torch.Tensor
) -> Outputs | None:
    """Run SenseVoice in torch, and return its CTC logits and their lengths."""
    middle = torch.tensor(_EVENT_AND_EMOTION).expand(len(features), -1)
    queries = model.embed(torch.column_stack([language, middle, text_norm]))
    encoded, counts = model.encoder(torch.cat([queries, features], dim=1), lengths + queries.shape[1])
    return model.ctc.ctc_lo(encoded), counts
