"""Puts our audio reader and speed perturbation behind FunASR's dataset classes."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from funasr.register import tables
from funasr.utils.load_utils import load_audio_text_image_video as funasr_loader
from msgspec import structs

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import change_speed, read_audio

Listener = Callable[[np.ndarray, int], np.ndarray]

_SPELT_CLIP = "ds_train.Clip"
_IN_MEMORY = "ds_train.Samples"

# Some datasets swallow a loading error and return None. This keeps the last one, so that the reason can be given.
last_failure: list[BadUtterance] = []
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_samples_in_memory: ContextVar[np.ndarray] = ContextVar("samples_in_memory")


class ClipPath(str):
    """A path, as datasets expect, that also knows its span."""

    clip: Clip

    @classmethod
    def of(cls, clip: Clip) -> "ClipPath":
        path = cls(clip.path)
        path.clip = clip
        return path


def spelt_out(clip: Clip) -> str:
    """For a chat, whose dataset cuts the path out of a longer text. `clip_of` reads it back."""
    if clip == Clip(clip.path):
        return clip.path
    return _SPELT_CLIP + json.dumps(structs.astuple(clip))


def clip_of(path: str) -> Clip:
    if isinstance(path, ClipPath):
        return path.clip
    if path.startswith(_SPELT_CLIP):
        return Clip(*json.loads(path.removeprefix(_SPELT_CLIP)))
    return Clip(path)


@contextmanager
def with_audio_transform(listener: Listener) -> Iterator[None]:
    """Within the block, `load` gives what the listener makes of the samples and their rate."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def in_memory(samples: np.ndarray) -> Iterator[str]:
    """A path for a chat to name, which `load` answers with these samples."""
    token = _samples_in_memory.set(samples)
    try:
        yield _IN_MEMORY
    finally:
        _samples_in_memory.reset(token)


def load(source: Any, fs: int = 16000, **options: Any) -> Any:
    """Takes the place of FunASR's loader, and so its arguments."""
    is_audio_path = isinstance(source, str) and options.get("data_type", "sound") == "sound"
    if not is_audio_path:
        return funasr_loader(source, fs=fs, **options)
    if source == _IN_MEMORY:
        return torch.from_numpy(_samples_in_memory.get())

    try:
        samples = read_audio(clip_of(source), fs)
        if listener := _listener.get():
            samples = listener(samples, fs)
    except BadUtterance as error:
        last_failure[:] = [error]
        raise
    return torch.from_numpy(samples)


class SpeedPerturbation:
    """Registered in place of FunASR's own, which needs sox through torchaudio, and torchaudio no longer has it."""

    def __init__(self, speed_perturb: list[float] | None = None, **_: Any) -> None:
        self._factors = list(speed_perturb or [1.0])

    def __call__(self, waveform: Any, fs: int, **_: Any) -> torch.Tensor:
        samples = torch.as_tensor(waveform).flatten().numpy()
        factor = random.choice(self._factors)
        return torch.from_numpy(change_speed(samples, fs, factor))


tables.preprocessor_classes["SpeechPreprocessSpeedPerturb"] = SpeedPerturbation
