"""Puts our audio reader and speed perturbation behind FunASR's dataset classes."""

import random
import sys
from typing import Any

import torch
from funasr.register import tables
from funasr.utils.load_utils import load_audio_text_image_video as funasr_loader

from ds_train.data.audio import BadUtterance, Clip, change_speed, is_ours_to_read, read_audio

# Some datasets swallow a loading error and return None. This keeps the reason.
failures: list[BadUtterance] = []


class Source(str):
    """A path, as datasets expect, that also knows its span."""

    clip: Clip

    @classmethod
    def of(cls, clip: Clip) -> "Source":
        source = cls(clip.path)
        source.clip = clip
        return source


def load(source: Any, fs: int = 16000, **options: Any) -> Any:
    if not isinstance(source, str) or options.get("data_type", "sound") != "sound":
        return funasr_loader(source, fs=fs, **options)
    clip = source.clip if isinstance(source, Source) else Clip(source)
    if not is_ours_to_read(source):
        return funasr_loader(clip.path, fs=fs, **options)[round(clip.start * fs) : clip.end and round(clip.end * fs)]
    try:
        return torch.from_numpy(read_audio(clip, fs))
    except BadUtterance as error:
        failures[:] = [error]
        raise


def use_our_reader(dataset_class: type) -> None:
    for kind in dataset_class.__mro__:
        module: Any = sys.modules.get(kind.__module__)
        if getattr(module, "load_audio_text_image_video", None) is funasr_loader:
            module.load_audio_text_image_video = load


class SpeedPerturbation:
    """FunASR's own needs sox through torchaudio, which no longer has it."""

    def __init__(self, speed_perturb: list[float] | None = None, **_: Any) -> None:
        self._factors = list(speed_perturb or [1.0])

    def __call__(self, waveform: Any, fs: int, **_: Any) -> torch.Tensor:
        samples = torch.as_tensor(waveform).flatten().numpy()
        return torch.from_numpy(change_speed(samples, fs, random.choice(self._factors)))


tables.preprocessor_classes["SpeechPreprocessSpeedPerturb"] = SpeedPerturbation
