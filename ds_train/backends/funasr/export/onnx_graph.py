"""Traces a model with FunASR's ONNX exporter, and compares onnxruntime's outputs with torch's."""

import copy
import tempfile
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes import graphs
from ds_train.utils.errors import RunError, one_line
from ds_train.utils.log import announce, quietly
from ds_train.utils.patching import Patches

Inputs = tuple[torch.Tensor, ...]
Outputs = tuple[torch.Tensor, torch.Tensor]  # scores of shape (batch, position, token), and each utterance's length
Preprocess = Callable[[torch.Tensor], torch.Tensor]  # of the features
Postprocess = Callable[[Outputs], Outputs]

# Test batches, as frames per utterance. The trace has two utterances of up to 30, and FunASR's masks are made for 512.
_BATCHES = ((17,), (90, 41, 63), (600,))
_AUTO_LANGUAGE = 0  # these are rows of SenseVoice's table of queries
_EVENT_AND_EMOTION = (1, 2)
_WITHOUT_TEXT_NORM = 15


class Adapter(NamedTuple):
    """The first and the last step of a graph, which adapt the model to a runtime."""

    preprocess: Preprocess | None = None
    postprocess: Postprocess | None = None

    def before(self, inputs: Inputs) -> Inputs:
        """Return the model's inputs for those of the graph."""
        features, *others = inputs
        return (self.preprocess(features), *others) if self.preprocess else inputs

    def after(self, outputs: Outputs) -> Outputs:
        """Return the graph's outputs for those of the model."""
        return self.postprocess(outputs) if self.postprocess else outputs


def write(
    parts: ModelParts, folder: Path, precision: str, adapter: Adapter, metadata: Mapping[str, str] | None = None
) -> None:
    """Trace the model, compare the graph with torch in fp32, and write it into the folder in this precision."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as traced:
        announce("tracing the model")
        _export(parts, adapter, Path(traced))
        announce("comparing onnxruntime with torch")
        _require_same_outputs(parts, adapter, Path(traced))
        graphs.save(Path(traced), folder, precision, metadata)


def _export(parts: ModelParts, adapter: Adapter, folder: Path) -> None:
    """Write model.onnx into the folder with FunASR's exporter. The exporter modifies its model, so it gets a copy."""
    names = {key: parts.options.get(key) for key in ("encoder", "predictor", "decoder")}
    try:
        with quietly(), warnings.catch_warnings(), Patches() as patches:
            from funasr.utils.export_utils import export  # importing it turns all warnings off

            warnings.simplefilter("ignore")
            patches.wrap(torch.onnx, "export", partial(_trace, parts, adapter))
            export(copy.deepcopy(parts.model), output_dir=str(folder), init_param="", device="cpu", **names)
    except Exception as error:
        raise RunError(f"FunASR's exporter failed: {one_line(error)}") from error


def _trace(
    parts: ModelParts,
    adapter: Adapter,
    export: Callable[..., Any],
    model: nn.Module,
    _: Inputs,
    path: str,
    **options: Any,
) -> None:
    """Call `torch.onnx.export` with example inputs that fit this model, and with the TorchScript tracer.

    FunASR's example inputs fit only the released models, and it does not select the tracer that its code needs.
    """
    model.register_forward_pre_hook(lambda _model, inputs: adapter.before(inputs))
    model.register_forward_hook(lambda _model, _inputs, outputs: adapter.after(outputs))
    export(model, _test_inputs(parts, (6, 30)), path, **options, dynamo=False)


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


def _require_same_outputs(parts: ModelParts, adapter: Adapter, folder: Path) -> None:
    """Raise a RunError unless the exported graph and the torch model agree on a few test batches."""
    session = graphs.open_session(folder)
    in_torch = _run_sense_voice if parts.family.has_tags else _run_paraformer

    compared = 0
    for frames in _BATCHES:
        inputs = _test_inputs(parts, frames)
        with torch.no_grad():
            expected = in_torch(parts.model, *adapter.before(inputs))
        if expected is None:
            continue
        feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
        scores, counts = graphs.run(session, feed)
        _require_close((scores, counts), adapter.after(expected))
        compared += 1
    if not compared:
        raise RunError("this Paraformer predicts no token for any test input, so its graph cannot be checked")


def _require_close(found: Outputs, expected: Outputs) -> None:
    """Raise a RunError if onnxruntime's lengths differ from torch's, or its scores by more than the tolerance."""
    counts = expected[1].tolist()
    if found[1].tolist() != counts:
        lengths = f"{found[1].tolist()}, and torch of {counts}"
        raise RunError(f"{graphs.NOT_THE_MODEL}: onnxruntime gives outputs of lengths {lengths}")
    for theirs, ours, count in zip(found[0], expected[0], counts, strict=True):
        if count:
            graphs.require_close(theirs[:count], ours[:count])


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
