"""Runs a CTC model of transformers in onnxruntime. Its features and its text come from the model's own processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ds_train.backends.runtimes.base import ONNX, Runtime
from ds_train.backends.runtimes.graphs import open_session
from ds_train.metrics.alignment import join_pieces
from ds_train.metrics.stats import WER
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.utils.errors import UserError


class OnnxCtc(Runtime):
    """An export of a model of transformers with `--format onnx`."""

    program = ONNX
    primary_metric = WER.name

    def needed_files(self) -> Sequence[str]:
        """Return the names of the processor's settings."""
        return ["config.json", "tokenizer_config.json"]

    def build(self) -> Any:
        """Return the session and the processor."""
        from ds_train.backends.huggingface.kind_files import read_processor  # transformers is optional

        try:
            processor = read_processor(self.folder)
        except UserError as error:  # its advice, to take the base model's processor, can give the wrong vocabulary
            raise UserError(
                f"the vocabulary or the feature settings in {self.folder} are missing or damaged. "
                "Copy the whole folder, or export it again."
            ) from error
        return open_session(self.folder), processor

    def decode(self, samples: np.ndarray, language: str = "", use_itn: bool | None = None) -> str:
        """Return the text of one clip, from the likeliest symbol of each frame. A long clip is cut at quiet points."""
        session, processor = self.model
        texts = []
        for window in cut_into_windows([samples], self.rate, self.description.window_seconds):
            features = processor.feature_extractor(window, sampling_rate=self.rate, return_tensors="np")
            (logits,) = session.run(None, dict(features))
            texts.append(processor.tokenizer.decode(logits[0].argmax(-1).tolist()))
        return join_pieces(texts)
