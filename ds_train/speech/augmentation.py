"""Adds a room's echo and recorded noise to training audio, before any back end computes its features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from ds_train.config.settings import DataSettings
from ds_train.data.seeds import derive_seed, host_seed
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import FRAMES_PER_SECOND, duration, read_audio
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, warn_once

_LONGEST_ECHO_SECONDS = 10
_SILENT_POWER = 1e-12


class Augmentation:
    """`dataset_conf.reverb`, and then `dataset_conf.noise`. The length stays, so the batch plan holds."""

    def __init__(self, settings: DataSettings) -> None:
        self._noise = settings.noise
        self._reverb = settings.reverb
        if self._noise:
            self._noises = _Recordings("dataset_conf.noise", self._noise.source, settings)
        if self._reverb:
            self._rooms = _Recordings("dataset_conf.reverb", self._reverb.source, settings)

    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        # A generator of its own leaves dither and SpecAugment as they are. The length tells a chat's clips apart.
        generator = np.random.default_rng(derive_seed(host_seed(), "augmentation", len(samples)))
        if self._reverb and generator.random() < self._reverb.probability:
            samples = reverberate(samples, self._rooms.draw_response(generator, rate))
        if self._noise and generator.random() < self._noise.probability:
            noise = self._noises.draw_stretch(generator, len(samples), rate)
            samples = mix(samples, noise, generator.uniform(*self._noise.snr_db))
        return samples


def mix(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """The ratio is of the mean powers. Silence adds nothing."""
    if _power(noise) < _SILENT_POWER:
        return speech
    gain = (_power(speech) / _power(noise) / 10 ** (snr_db / 10)) ** 0.5
    return speech + gain * noise


def reverberate(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The direct sound, which is the response's peak, stays where the speech was. So does the power."""
    size = 1 << (len(speech) + len(response)).bit_length()
    echoing = np.fft.irfft(np.fft.rfft(speech, size) * np.fft.rfft(response, size), size)
    delay = int(np.abs(response).argmax())
    echoing = echoing[delay : delay + len(speech)]
    if _power(echoing) == 0:
        return speech
    return (echoing * (_power(speech) / _power(echoing)) ** 0.5).astype(np.float32)


def _power(samples: np.ndarray) -> float:
    return float(np.square(samples, dtype=np.float64).mean())


class _Recordings:
    """The audio of a folder or a manifest, to draw from. Each recording is as likely as any other."""

    def __init__(self, setting: str, source: Path, settings: DataSettings) -> None:
        self._setting = setting
        options = replace(ReadOptions.of(settings), remeasure=True, needs_text=False)
        try:
            self._index = ManifestIndex(source, options)
        except UserError as error:
            raise UserError(f"{setting}.source: {error}") from error
        self._rows = np.flatnonzero(self._index.source_len >= 0)
        self._report_unreadable()

    def draw_response(self, generator: np.random.Generator, rate: int) -> np.ndarray:
        """Of one channel, since the mean of several microphones is no room's response."""
        clip, seconds = self._draw(generator)
        if seconds > _LONGEST_ECHO_SECONDS:
            clip = structs.replace(clip, end=clip.start + _LONGEST_ECHO_SECONDS)
        return self._read(structs.replace(clip, channel=clip.channel or 0), rate)

    def draw_stretch(self, generator: np.random.Generator, count: int, rate: int) -> np.ndarray:
        """From a random place. A recording that is too short is repeated."""
        clip, seconds = self._draw(generator)
        wanted = count / rate
        if seconds > wanted:
            start = clip.start + generator.uniform(0, seconds - wanted)
            samples = self._read(structs.replace(clip, start=start, end=start + wanted), rate)
        else:
            whole = self._read(clip, rate)
            samples = np.roll(whole, generator.integers(len(whole)))
        return np.resize(samples, count)

    def _draw(self, generator: np.random.Generator) -> tuple[Clip, float]:
        row = int(generator.choice(self._rows))
        return self._index.clip(row), int(self._index.source_len[row]) / FRAMES_PER_SECOND

    def _read(self, clip: Clip, rate: int) -> np.ndarray:
        """A damaged recording gives silence, which changes nothing: the utterance itself is sound."""
        try:
            samples = read_audio(clip, rate, min_seconds=0)
        except BadUtterance as error:
            warn_once(f"{self._setting} is left out where it draws this recording: {error}")
            samples = np.empty(0, np.float32)
        if len(samples) == 0:
            return np.zeros(1, np.float32)
        return samples

    def _report_unreadable(self) -> None:
        index = self._index
        unreadable = np.flatnonzero(index.source_len < 0)
        if len(unreadable) == 0:
            return
        message = f"{self._setting}: {len(unreadable):,} of {len(index):,} recordings cannot be read"
        try:
            duration(index.clip(int(unreadable[0])))
        except BadUtterance as error:
            message += f": {error}"
        if len(self._rows) == 0:
            raise UserError(message)
        log.warning(message)
