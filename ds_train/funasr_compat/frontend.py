"""FunASR's frontends on our filterbank, which is faster, and whose dither can be seeded."""

from functools import lru_cache, partial
from typing import Any
from unittest import mock

import torch
from funasr.frontends.wav_frontend import WavFrontend, WavFrontendOnline
from funasr.utils import fbank as funasr_fbank
from torch.nn.utils.rnn import pad_sequence

from ds_train.data.fbank import Filterbank, normalize, stack_frames


def use_our_filterbank(frontend: Any) -> None:
    """A subclass with a forward of its own keeps it."""
    if type(frontend).forward is WavFrontend.forward:
        filterbank = Filterbank(
            frontend.fs,
            frontend.n_mels,
            frontend.window,
            frontend.frame_length,
            frontend.frame_shift,
            frontend.dither,
            frontend.snip_edges,
        )
        frontend.forward = partial(_features, frontend, filterbank)
    elif isinstance(frontend, WavFrontendOnline):  # it keeps its own caching, stacking and CMVN
        frontend.forward = mock.patch.object(funasr_fbank, "fbank", kaldi_fbank)(frontend.forward)


def _features(
    frontend: Any, filterbank: Filterbank, waveforms: torch.Tensor, lengths: Any, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    scale = 2**15 if frontend.upsacle_samples else 1  # FunASR's spelling
    clips = []
    for waveform, length in zip(waveforms, lengths, strict=True):
        features = stack_frames(filterbank(waveform[:length].float() * scale), frontend.lfr_m, frontend.lfr_n)
        clips.append(features if frontend.cmvn is None else normalize(features, frontend.cmvn))
    padded = clips[0][None] if len(clips) == 1 else pad_sequence(clips, batch_first=True)
    return padded, torch.tensor([len(features) for features in clips])


_filterbank = lru_cache(Filterbank)


def kaldi_fbank(waveform: torch.Tensor, **options: Any) -> torch.Tensor:
    names = ("sample_frequency", "num_mel_bins", "window_type", "frame_length", "frame_shift", "dither")
    return _filterbank(*(options[name] for name in names))(waveform[0].float())
