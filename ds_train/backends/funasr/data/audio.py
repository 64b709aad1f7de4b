"""Makes FunASR's dataset classes use our audio reader and our speed perturbation."""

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

AudioTransform = Callable[[np.ndarray, int], np.ndarray]

_ENCODED_CLIP_PREFIX = "ds_train.Clip"
_IN_MEMORY = "ds_train.Samples"

# Some datasets swallow a loading error and return None. This keeps the last one, so that the reason can be given.
last_failure: list[BadUtterance] = []
_transform: ContextVar[AudioTransform | None] = ContextVar("transform", default=None)
_samples_in_memory: ContextVar[np.ndarray] = ContextVar("samples_in_memory")


class ClipPath(str):
    """A path string, as FunASR's datasets expect, that also carries its `Clip` with the span to read."""

    clip: Clip

    @classmethod
    def of(cls, clip: Clip) -> "ClipPath":
        """Return the clip's path, with the clip attached."""
        path = cls(clip.path)
        path.clip = clip
        return path


def encode_clip(clip: Clip) -> str:
    """Encode a clip, with its span, as a plain string that `clip_of` can decode.

    Chats need this, because their dataset cuts the path out of a longer text, which would lose a `ClipPath`.
    """
    if clip == Clip(clip.path):
        return clip.path
    return _ENCODED_CLIP_PREFIX + json.dumps(structs.astuple(clip))


def clip_of(path: str) -> Clip:
    """Return the clip for a plain path, a `ClipPath`, or a string from `encode_clip`."""
    if isinstance(path, ClipPath):
        return path.clip
    if path.startswith(_ENCODED_CLIP_PREFIX):
        return Clip(*json.loads(path.removeprefix(_ENCODED_CLIP_PREFIX)))
    return Clip(path)


@contextmanager
def with_audio_transform(transform: AudioTransform) -> Iterator[None]:
    """Within the block, make `load` pass the samples that it reads, and their rate, through `transform`."""
    token = _transform.set(transform)
    try:
        yield
    finally:
        _transform.reset(token)


@contextmanager
def in_memory(samples: np.ndarray) -> Iterator[str]:
    """Yield a placeholder path for which `load` returns these samples, so that a chat can refer to them."""
    token = _samples_in_memory.set(samples)
    try:
        yield _IN_MEMORY
    finally:
        _samples_in_memory.reset(token)


def load(source: Any, fs: int = 16000, **options: Any) -> Any:
    """Read audio at the rate `fs`, apply any `with_audio_transform`, and return the samples as a tensor.

    This replaces FunASR's loader, and so takes the same arguments. The samples of `in_memory` are returned unchanged.
    Anything else but an audio path is passed on to FunASR's loader. A BadUtterance is recorded in `last_failure` before
    it is raised.
    """
    is_audio_path = isinstance(source, str) and options.get("data_type", "sound") == "sound"
    if not is_audio_path:
        return funasr_loader(source, fs=fs, **options)
    if source == _IN_MEMORY:
        return torch.from_numpy(_samples_in_memory.get())

    try:
        samples = read_audio(clip_of(source), fs)
        if transform := _transform.get():
            samples = transform(samples, fs)
    except BadUtterance as error:
        last_failure[:] = [error]
        raise
    return torch.from_numpy(samples)


class SpeedPerturbation:
    """Changes a waveform's speed by a randomly chosen factor.

    It is registered in place of FunASR's class, which needs sox through torchaudio, and torchaudio no longer has sox.
    """

    def __init__(self, speed_perturb: list[float] | None = None, **_: Any) -> None:
        self._factors = list(speed_perturb or [1.0])

    def __call__(self, waveform: Any, fs: int, **_: Any) -> torch.Tensor:
        samples = torch.as_tensor(waveform).flatten().numpy()
        factor = random.choice(self._factors)
        return torch.from_numpy(change_speed(samples, fs, factor))


tables.preprocessor_classes["SpeechPreprocessSpeedPerturb"] = SpeedPerturbation
