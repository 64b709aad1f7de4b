"""Puts our audio reader and speed perturbation behind FunASR's dataset classes."""

import random
from typing import Any

import torch
from funasr.register import tables
from funasr.utils.load_utils import load_audio_text_image_video as funasr_loader

from ds_train.errors import one_line
from ds_train.speech.audio import BadUtterance, Clip, change_speed, is_ours_to_read, read_audio

# Some datasets swallow a loading error and return None. This keeps the last one, so that the reason can be given.
last_failure: list[BadUtterance] = []


class ClipPath(str):
    """A path, as datasets expect, that also knows its span."""

    clip: Clip

    @classmethod
    def of(cls, clip: Clip) -> "ClipPath":
        path = cls(clip.path)
        path.clip = clip
        return path


def clip_of(path: str) -> Clip:
    if isinstance(path, ClipPath):
        return path.clip
    return Clip(path)


def load(source: Any, fs: int = 16000, **options: Any) -> Any:
    """Takes the place of FunASR's loader, and so its arguments."""
    is_audio_path = isinstance(source, str) and options.get("data_type", "sound") == "sound"
    if not is_audio_path:
        return funasr_loader(source, fs=fs, **options)

    clip = clip_of(source)
    try:
        if is_ours_to_read(clip.path):
            return torch.from_numpy(read_audio(clip, fs))
        return _load_with_funasr(clip, fs, options)
    except BadUtterance as error:
        last_failure[:] = [error]
        raise


def _load_with_funasr(clip: Clip, fs: int, options: dict[str, Any]) -> Any:
    try:
        samples = funasr_loader(clip.path, fs=fs, **options)
    except Exception as error:  # it tries one library after another, so it can fail in any way
        raise BadUtterance(f"FunASR cannot load the audio: {one_line(error)}") from error
    if isinstance(samples, str):  # it hands back a path that it does not find
        raise BadUtterance("FunASR does not find the audio")
    if clip.end is not None:
        samples = samples[: round(clip.end * fs)]
    return samples[round(clip.start * fs) :]


class SpeedPerturbation:
    """Registered in place of FunASR's own, which needs sox through torchaudio, and torchaudio no longer has it."""

    def __init__(self, speed_perturb: list[float] | None = None, **_: Any) -> None:
        self._factors = list(speed_perturb or [1.0])

    def __call__(self, waveform: Any, fs: int, **_: Any) -> torch.Tensor:
        samples = torch.as_tensor(waveform).flatten().numpy()
        factor = random.choice(self._factors)
        return torch.from_numpy(change_speed(samples, fs, factor))


tables.preprocessor_classes["SpeechPreprocessSpeedPerturb"] = SpeedPerturbation
