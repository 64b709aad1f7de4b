"""Writes the folder for `export --format onnx`: a CTC model's graph, from its features to its logits."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import nn
from transformers import AutoModelForCTC

from ds_train.backends.base import Exported
from ds_train.backends.huggingface.kind_files import read_processor
from ds_train.backends.huggingface.model_folder import WEIGHTS
from ds_train.backends.huggingface.transcriber import WINDOW_SECONDS
from ds_train.backends.runtimes import graphs
from ds_train.backends.runtimes.base import ONNX, Description
from ds_train.checkpoint.exports import GRAPH, recipe_in
from ds_train.checkpoint.folder import RECIPE, write_assets
from ds_train.utils.errors import RunError, one_line
from ds_train.utils.log import announce, quietly

_OPSET = 17
_TRACED_SECONDS = (2.0, 1.3)  # a batch with padding, so that the graph keeps its masks
_CHECKED_SECONDS = ((0.5,), (3.1, 1.0, 2.2), (12.0,))
_HOW_TO_LOAD = """\
import onnxruntime
import soundfile
import soxr
from transformers import AutoProcessor

session, processor = onnxruntime.InferenceSession("model.onnx"), AutoProcessor.from_pretrained(".")
channels, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)
samples = soxr.resample(channels.mean(axis=1), rate, {rate})
features = processor.feature_extractor(samples, sampling_rate={rate}, return_tensors="np")
(logits,) = session.run(None, dict(features))
print(processor.tokenizer.decode(logits[0].argmax(-1).tolist()))"""


class _Logits(nn.Module):
    """A CTC model that takes its inputs by position, and returns only its logits."""

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True))).logits


def write(write_plain: Callable[[Path], None], precision: str, folder: Path) -> Exported:
    """Trace the model that `write_plain` writes, check the graph against torch, and save it with the processor."""
    ONNX.require("--format onnx")
    write_plain(folder)
    extractor = read_processor(folder).feature_extractor
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as traced:
        model_type = _trace_and_check(folder, extractor, Path(traced))
        (folder / WEIGHTS).unlink()
        graphs.save(Path(traced), folder, precision)

    rate = extractor.sampling_rate
    description = Description(
        name=ONNX.name, model=model_type, precision=precision, rate=rate, window_seconds=WINDOW_SECONDS
    )
    write_assets({RECIPE: yaml.safe_dump(description.with_defaults(**recipe_in(folder)))}, folder)
    return Exported(_HOW_TO_LOAD.format(rate=rate), checks=[graphs.what_was_checked(precision)], library="onnx")


@torch.no_grad()
def _trace_and_check(plain: Path, extractor: Any, traced: Path) -> str:
    """Write the graph of a folder's model into `traced`, compare its logits with torch's, and return the model type."""
    model = AutoModelForCTC.from_pretrained(plain, attn_implementation="eager")
    example = _features_of_noise(extractor, _TRACED_SECONDS)
    module = _Logits(model, list(example)).eval()
    axes = {name: {0: "batch", 1: "length"} for name in example} | {"logits": {0: "batch", 1: "frames"}}
    announce("tracing the model")
    try:
        with quietly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, example.values())),
                str(traced / GRAPH),
                input_names=list(example),
                output_names=["logits"],
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,
            )
    except Exception as error:
        raise RunError(f"torch cannot trace this model: {one_line(error)}") from error

    announce("comparing onnxruntime with torch")
    session = graphs.open_session(traced)
    for seconds in _CHECKED_SECONDS:
        inputs = _features_of_noise(extractor, seconds)
        (logits,) = graphs.run(session, inputs)
        graphs.require_close(logits, module(*map(torch.from_numpy, inputs.values())))
    return model.config.model_type


def _features_of_noise(extractor: Any, seconds: tuple[float, ...]) -> dict[str, np.ndarray]:
    """Return the feature extractor's padded batch for clips of seeded noise with these lengths."""
    rate, generator = extractor.sampling_rate, np.random.default_rng(0)
    clips = [generator.normal(0, 0.1, round(each * rate)).astype(np.float32) for each in seconds]
    return dict(extractor(clips, sampling_rate=rate, padding=True, return_tensors="np"))
