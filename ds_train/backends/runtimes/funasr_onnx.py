"""Runs Paraformer or SenseVoice in funasr_onnx."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ds_train.backends.runtimes import sense_voice
from ds_train.backends.runtimes.base import FUNASR_ONNX, Runtime
from ds_train.utils.log import quietly

CMVN = "am.mvn"
PARAFORMER_TOKENS = "tokens.json"
SENSE_VOICE_PIECES = "chn_jpn_yue_eng_ko_spectok.bpe.model"


class FunasrOnnx(Runtime):
    """An export of a FunASR model with `--format onnx`."""

    program = FUNASR_ONNX

    def needed_files(self) -> Sequence[str]:
        """Return the names of the CMVN and of the tokens."""
        return [CMVN, PARAFORMER_TOKENS if self.description.model == "Paraformer" else SENSE_VOICE_PIECES]

    def build(self) -> Any:
        """Return the object of funasr_onnx's class that has the model's name."""
        with quietly():
            model_class = getattr(importlib.import_module("funasr_onnx"), self.description.model)
            return model_class(str(self.folder), intra_op_num_threads=self.threads)

    def decode(self, samples: np.ndarray, language: str = "", use_itn: bool | None = None) -> str:
        """Return the text of one clip."""
        if self.description.model != "Paraformer":
            tags = sense_voice.tags_for(self.defaults, language, use_itn)
            text_norm = "withitn" if tags["use_itn"] else "woitn"
            return self.model(samples, language=[tags["language"]], textnorm=[text_norm])[0]
        results = self.model(samples)  # there are none if the model predicts no token
        text_and_words = results[0]["preds"] if results else ""
        return text_and_words if isinstance(text_and_words, str) else text_and_words[0]
