"""Every use of transformers' private names. tests/test_private_names.py checks each."""

import importlib
from typing import Any

import torch

from ds_train.speech.audio.fbank import Filterbank


def wav2vec2_frames(model: Any, input_length: int) -> int:
    """Return the number of frames that wav2vec2, or one of its kin, gives for an input of this length."""
    return int(model._get_feat_extract_output_lengths(torch.tensor(input_length)))


def parakeet_frames(model: Any, input_length: int) -> int:
    """Return the number of frames that Parakeet gives for an input of this length."""
    return int(model._get_subsampling_output_length(torch.tensor(input_length)))


def nano_feature_extractor() -> Any:
    """Return Fun-ASR-Nano's class of feature extractor, with our filterbank in place of torchaudio's."""
    stock = importlib.import_module("transformers.models.fun_asr_nano.feature_extraction_fun_asr_nano")

    class FunAsrNanoFeatureExtractor(stock.FunAsrNanoFeatureExtractor):  # type: ignore[name-defined]
        """Computes Nano's features without torchaudio. It keeps the stock name, which is saved with its settings."""

        def _extract_fbank_features(self, waveform: torch.Tensor) -> torch.Tensor:
            sizes = (self.frame_length, self.frame_shift)
            return Filterbank(self.sampling_rate, self.feature_size, self.window, *sizes, dither=0)(waveform)

    return FunAsrNanoFeatureExtractor
